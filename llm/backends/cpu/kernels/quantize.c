// Quantizes the operands of a quantized matmul. A task is one row, or one block of routed rows.
#include "quantized.h"

typedef Small Smalls __attribute__((vector_size(LANES * sizeof(Small))));

INLINE void quantize_group(Vec values[GROUP_VECS], OperandGroup *out) {
    rotate_group(values);
    const float largest = largest_magnitude(values);
    Vec total = vec_splat(0);
    UNROLLED for (int v = 0; v < GROUP_VECS; v++) {
        Vec rounded = vec_round(values[v] * (127 / largest));
        Smalls smalls = __builtin_convertvector(__builtin_convertvector(rounded, Ints), Smalls);
        memcpy(out->values + v * LANES, &smalls, sizeof smalls);
        total += rounded;
    }
    out->scale = largest * (1.0f / 127);
    out->bias = WEIGHT_OFFSET ? -WEIGHT_OFFSET * vec_sum(total) : 0;
}

INLINE void quantize_at(const Operand *row, const float *scales, int count, OperandGroup *out) {
    Vec values[GROUP_VECS];
    UNROLLED for (int at = 0; at < GROUP; at += LANES) {
        values[at / LANES] = vec_splat(0);
        if (at >= count) continue;
        Vec operands = vec_load_operands(row + operand_index(0, at, GROUP));
        values[at / LANES] = operands * vec_load(scales + at);
        for (int lane = count - at; lane < LANES; lane++) values[at / LANES][lane] = 0;
    }
    quantize_group(values, out);
}

static void quantize_row(const Op *op, int row, int matrix) {
    const int width = op->input_width;
    const float *scales = op->matrix->input_scales + (size_t)matrix * round_up(width, GROUP);
    const Operand *in = (const Operand *)op->input + operand_index(row, 0, width);
    OperandGroup *out = (OperandGroup *)op->output + group_index(row, 0, width);
    int at = 0;
    for (; at + GROUP <= width; at += GROUP, out += QUANTIZED_ROWS)
        quantize_at(in + at * TILE_ROWS, scales + at, GROUP, out);
    if (at < width) quantize_at(in + at * TILE_ROWS, scales + at, width - at, out);
}

static int count_tasks(const Op *op) { return op->routing ? op->routing->block_count : *op->rows; }

static void run_quantize(const Op *op, int task, int thread) {
    RowBlock block = op->routing ? op->routing->blocks[task] : (RowBlock){0, task, task + 1};
    for (int row = block.first; row < block.end; row++) quantize_row(op, row, block.matrix);
}

EXPORT const Kernel quantize = {count_tasks, run_quantize};
