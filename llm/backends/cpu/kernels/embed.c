// Looks tokens up in a packed matrix, so that a tied output head needs no second copy.
// A task is one token.
#include "matrix.h"
#include "step.h"

static int count_tokens(const Op *op) { return *op->rows; }

static void read_bf16(const Matrix *table, int id, float scale, float *out) {
    const Bf16 *weights = (const Bf16 *)table->panels;
    for (int at = 0; at < table->inputs; at++)
        out[at] = bf16_to_float(weights[panel_index(id, at, table->inputs)]) * scale;
}

static void read_bytes(const Matrix *table, int id, float scale, float *out) {
    const uint8_t *panel = panel_at(table, id / PANEL);
    for (int first = 0; first < table->inputs; first += GROUP, panel += group_bytes(8)) {
        union { Vec vectors[GROUP_VECS]; float each[GROUP]; } values;
        for (int at = 0; at < GROUP; at++)
            values.each[at] = (int8_t)(panel[weight_index(id % PANEL, at, 8)] - WEIGHT_OFFSET);
        rotate_group(values.vectors);
        float factor = scale * bf16_to_float(((const Bf16 *)panel)[scale_index(id % PANEL)]);
        for (int at = first; at < min_int(first + GROUP, table->inputs); at++)
            out[at] = values.each[at - first] * table->input_scales[at] * factor;
    }
}

static void run_embed(const Op *op, int token, int thread) {
    const Step *step = op->step;
    const Place place = locate_token(step, token);
    const int id = step->tokens[(size_t)place.row * step->tokens_stride + place.position];
    const int width = op->output_width;
    float *out = float_row(op->output, token, width);
    (op->matrix->bits == 16 ? read_bf16 : read_bytes)(op->matrix, id, op->scale, out);
    memset(out + width, 0, (round_up(width, PANEL) - width) * sizeof(float));
}

EXPORT const Kernel embed = {count_tokens, run_embed};
