// The kernels that treat each row alone. A task is one row.
#include "activation.h"
#include "nonlinear.h"

#define COUNT_ROWS(arguments) (*(arguments)->output.count)

STRUCT(RmsNorm,
    Activation input, output;
    const float *weights;
    float epsilon;
    int32_t group;  // Each run of this many columns is normalized alone.
    int32_t adds_to_output;
);

static void run_rms_norm(const RmsNorm *arguments, int row, int thread) {
    const RmsNorm norm = *arguments;  // A copy, which stores cannot alias.
    for (int first = 0; first < norm.input.width; first += norm.group) {
        const float squares = sum_of_squares(&norm.input, row, first, norm.group);
        const float factor = 1 / sqrtf(squares / norm.group + norm.epsilon);
        for (int at = first, left = norm.group; left > 0; at += LANES, left -= LANES) {
            Vec values = load_columns(&norm.input, row, at, left) * factor;
            values *= vec_load_some(norm.weights + at, left, 0);
            if (norm.adds_to_output) values += load_columns(&norm.output, row, at, left);
            store_columns(&norm.output, row, at, values, left);
        }
    }
}

KERNEL(rms_norm, RmsNorm, COUNT_ROWS, run_rms_norm);

STRUCT(LayerNorm,
    Activation input, output;  // The input is floats.
    const float *weights, *biases;  // The biases may be NULL.
    float epsilon;
);

static void run_layer_norm(const LayerNorm *arguments, int row, int thread) {
    const LayerNorm norm = *arguments;
    const int width = norm.input.width;
    const float *in = float_row(&norm.input, row);
    Vec sums = vec_splat(0), squares = sums;
    for (int at = 0; at < width; at += LANES) sums += vec_load_some(in + at, width - at, 0);
    const float mean = vec_sum(sums) / width;
    for (int at = 0; at < width; at += LANES) {
        const Vec centered = vec_load_some(in + at, width - at, mean) - mean;
        squares = vec_fma(centered, centered, squares);
    }
    const float factor = 1 / sqrtf(vec_sum(squares) / width + norm.epsilon);
    for (int at = 0, left = width; left > 0; at += LANES, left -= LANES) {
        Vec values = (vec_load_some(in + at, left, 0) - mean) * factor;
        values *= vec_load_some(norm.weights + at, left, 0);
        if (norm.biases) values += vec_load_some(norm.biases + at, left, 0);
        store_columns(&norm.output, row, at, values, left);
    }
}

KERNEL(layer_norm, LayerNorm, COUNT_ROWS, run_layer_norm);

STRUCT(Gate, Activation input, gates, output; Nonlinearity function;);

INLINE void gate_row(const Gate *gate, int row) {
    const Activation *gates = &gate->gates;
    const Vec first_gate = vec_splat(load_columns(gates, row, 0, 1)[0]);
    for (int at = 0, left = gate->input.width; left > 0; at += LANES, left -= LANES) {
        Vec own = gates->width == 1 ? first_gate : load_columns(gates, row, at, left);
        Vec values = load_columns(&gate->input, row, at, left);
        store_columns(&gate->output, row, at, activate_gated(&gate->function, own, values), left);
    }
}

// For rows that are sorted by expert, a task is one block of them.
static void run_gate(const Gate *arguments, int task, int thread) {
    const Gate gate = *arguments;
    const RowBlock own = {.first = task, .end = task + 1};
    const RowBlock rows = gate.output.blocks ? gate.output.blocks[task] : own;
    for (int row = rows.first; row < rows.end; row++) gate_row(&gate, row);
}

KERNEL(gate, Gate, COUNT_ROWS, run_gate);

// Converts between the two layouts, or scales a buffer in place.
STRUCT(Copy, Activation input, output; float scale;);

static void run_copy(const Copy *copy, int row, int thread) {
    copy_row(&copy->input, row, &copy->output, row, copy->scale);
}

KERNEL(copy, Copy, COUNT_ROWS, run_copy);

STRUCT(LogitRows, const Step *step; Activation input, output;);

static void run_logit_rows(const LogitRows *rows, int row, int thread) {
    int tokens = 0, logits = 0;
    for (const Chunk *chunk = rows->step->chunks; logits <= row; chunk++) {
        tokens += chunk->length;
        logits += chunk->logits;
    }
    copy_row(&rows->input, tokens - logits + row, &rows->output, row, 1);
}

KERNEL(logit_rows, LogitRows, COUNT_ROWS, run_logit_rows);
