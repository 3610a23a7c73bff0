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
