// The ops that treat each row alone. A task is one row.
#include "step.h"

static int count_rows(const Op *op) { return *op->rows; }

static void run_rms_norm(const Op *op, int row, int thread) {
    int width = op->input_width;
    const float *in = float_row(op->input, row, width), *weights = op->norm;
    float factor = inverse_rms(in, width, op->scale);
    for (int at = 0; at < width; at += LANES) {
        Vec normed = vec_load(in + at) * factor * vec_load_some(weights + at, width - at, 0);
        store_operands(op->output, width, row, at, normed, LANES);
    }
}

static void run_add_rms_norm(const Op *op, int row, int thread) {
    int width = op->input_width;
    const float *in = float_row(op->input, row, width), *weights = op->norm;
    float *out = float_row(op->output, row, width), factor = inverse_rms(in, width, op->scale);
    for (int at = 0; at < width; at++) out[at] += in[at] * factor * weights[at];
}

static void run_logit_rows(const Op *op, int row, int thread) {
    int token = 0, logits = 0, width = op->input_width;
    for (const Chunk *chunk = op->step->chunks; logits <= row; chunk++) {
        token += chunk->length;
        logits += chunk->logits;
    }
    memcpy(float_row(op->output, row, width), float_row(op->input, token - logits + row, width),
           round_up(width, PANEL) * sizeof(float));
}

EXPORT const Kernel rms_norm = {count_rows, run_rms_norm};
EXPORT const Kernel add_rms_norm = {count_rows, run_add_rms_norm};
EXPORT const Kernel logit_rows = {count_rows, run_logit_rows};
