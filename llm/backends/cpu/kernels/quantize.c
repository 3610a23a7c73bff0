// Quantizes the operands of a quantized matmul. A task is one row, or one block of routed rows.
#include "quantize.h"

INLINE void quantize_at(const Operand *in, const float *scales, int count, QuantizedGroup *out,
                        int row) {
    Vec values[GROUP_VECS];
    UNROLLED for (int at = 0; at < GROUP; at += LANES) {
        values[at / LANES] = vec_splat(0);
        if (at >= count) continue;
        Vec operands = vec_load_operands(in + operand_index(0, at, GROUP));
        values[at / LANES] = operands * vec_load(scales + at);
        for (int lane = count - at; lane < LANES; lane++) values[at / LANES][lane] = 0;
    }
    quantize_group(values, out, row);
}

STRUCT(Quantize, Activation input, output; const Matrix *matrix;);

static void quantize_row(const Quantize *quantize, int row, int matrix) {
    const int width = quantize->input.width;
    const float *scales = quantize->matrix->input_scales + (size_t)matrix * round_up(width, GROUP);
    const Operand *in = (const Operand *)quantize->input.data + operand_index(row, 0, width);
    QuantizedGroup *out = (QuantizedGroup *)quantize->output.data + group_index(row, 0, width);
    const int in_tile = row % QUANTIZED_ROWS;
    int at = 0;
    for (; at + GROUP <= width; at += GROUP, out++)
        quantize_at(in + at * TILE_ROWS, scales + at, GROUP, out, in_tile);
    if (at < width) quantize_at(in + at * TILE_ROWS, scales + at, width - at, out, in_tile);
}

static int count_tasks(const Quantize *quantize) { return *quantize->input.count; }

static void run_quantize(const Quantize *quantize, int task, int thread) {
    const RowBlock *blocks = quantize->input.blocks;
    const RowBlock block = blocks ? blocks[task] : (RowBlock){.first = task, .end = task + 1};
    for (int row = block.first; row < block.end; row++) quantize_row(quantize, row, block.matrix);
}

KERNEL(quantize, Quantize, count_tasks, run_quantize);
