// Quantizes the operands of a quantized matmul.
//
// A task is some columns of a tile of rows, or of a block of routed rows, which lie together.
#include "quantize.h"

INLINE void quantize_at(const Operand *in, const float *scales, int count, QuantizedSegment *out,
                        int row) {
    const int depth = round_up(count, SEGMENT);
    Vec values[GROUP_VECS];
    for (int at = 0; at < depth; at += LANES) {
        const Bits is_real = (Bits)((Ints)lane_numbers() < count - at);
        const Operand *from = in + operand_index(0, at, MAX_GROUP);
        const Vec operands = at < count ? vec_load_operands(from) : vec_splat(0);
        values[at / LANES] = operands * vec_load(scales + at);
        if (count % SEGMENT) values[at / LANES] = vec_keep(values[at / LANES], is_real);
    }
    quantize_group(values, depth, out, row);
}

STRUCT(Quantize, Activation input, output; const Matrix *matrix;);

// One row is too little work to share.
INLINE int task_columns(const Quantize *quantize) {
    const Activation *input = &quantize->input;
    return *input->count == 1 && !input->blocks ? input->width : MAX_GROUP;
}

static int count_tasks(const Quantize *quantize) {
    const int count = *quantize->input.count;
    const int blocks = quantize->input.blocks ? count : ceil_div(count, TILE_ROWS);
    return blocks * ceil_div(quantize->input.width, task_columns(quantize));
}

INLINE void quantize_rows(const Quantize *quantize, RowBlock block, int first, int count) {
    const int width = quantize->input.width;
    const float *scales =
        quantize->matrix->input_scales + (size_t)block.matrix * round_up(width, SEGMENT) + first;
    const Operand *in = quantize->input.data;
    QuantizedSegment *out = quantize->output.data;
    for (int row = block.first; row < block.end; row++)
        quantize_at(in + operand_index(row, first, width), scales, count,
                    out + segment_index(row, first, width), row % QUANTIZED_ROWS);
}

static void run_quantize(const Quantize *quantize, int task, int thread) {
    const Activation input = quantize->input;
    const int columns = task_columns(quantize), parts = ceil_div(input.width, columns);
    const int row = task / parts * TILE_ROWS, start = task % parts * columns;
    const RowBlock own = {.first = row, .end = min_int(row + TILE_ROWS, *input.count)};
    const RowBlock block = input.blocks ? input.blocks[task / parts] : own;
    const int group = widest_group(quantize->matrix->bits);
    for (int first = start; first < min_int(start + columns, input.width); first += group) {
        const int count = min_int(group, input.width - first);
        // The usual sizes get copies of their own, whose loops are unrolled.
        if (count == MAX_GROUP)
            quantize_rows(quantize, block, first, MAX_GROUP);
        else if (count == NIBBLE_GROUP)
            quantize_rows(quantize, block, first, NIBBLE_GROUP);
        else
            quantize_rows(quantize, block, first, count);
    }
}

KERNEL(quantize, Quantize, count_tasks, run_quantize);
