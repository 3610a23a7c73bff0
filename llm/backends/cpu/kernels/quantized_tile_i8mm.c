// Multiplies a quantized tile with Arm's SMMLA, which takes two rows, two outputs and two quads.
//
// Both layouts are those of the dot-product instructions, so each is interleaved as it is loaded.
// Dots are exact, so the sums have the same bits as those from quantized_tile.c.
#if defined(__ARM_FEATURE_MATMUL_INT8)
#include "quantized.h"

enum { ROW_PAIRS = (QUANTIZED_ROWS + 1) / 2, OUTPUT_PAIRS = PANEL / 2 };
enum { QUAD_ROW_BYTES = PANEL * QUAD, LOAD_DEPTH = sizeof(Vec), LOADS = SEGMENT / LOAD_DEPTH };

// The first eight bytes of both vectors, or the last eight.
INLINE Ints join_halves(Ints a, Ints b, int half) {
    const int64x2_t first = (int64x2_t)a, second = (int64x2_t)b;
    return (Ints)(half ? vzip2q_s64(first, second) : vzip1q_s64(first, second));
}

// Two quads of one output, then the same two of the next output.
INLINE Ints load_output_pair(const uint8_t *quads, int pair) {
    const uint8_t *from = quads + pair / 2 * sizeof(Vec);
    const Ints first = (Ints)vec_load(from), second = (Ints)vec_load(from + QUAD_ROW_BYTES);
    return pair % 2 ? vzip2q_s32(first, second) : vzip1q_s32(first, second);
}

// Each vector of dots holds two outputs of one row, then the same two of the next row.
INLINE void add_load(Ints dots[ROW_PAIRS][OUTPUT_PAIRS], const int8_t *values,
                     const uint8_t *weights, const int rows) {
    UNROLLED for (int half = 0; half < 2; half++)
        UNROLLED for (int outputs = 0; outputs < OUTPUT_PAIRS; outputs++) {
            const Ints pair = load_output_pair(weights + 2 * half * QUAD_ROW_BYTES, outputs);
            UNROLLED for (int row = 0; row < rows; row += 2) {
                // An odd last row is paired with itself.
                const Ints upper = (Ints)vec_load(values + row * SEGMENT);
                const Ints lower = (Ints)vec_load(values + min_int(row + 1, rows - 1) * SEGMENT);
                const Ints both = join_halves(upper, lower, half);
                Ints *to = &dots[row / 2][outputs];
                *to = vmmlaq_s32(*to, (int8x16_t)both, (int8x16_t)pair);
            }
        }
}

// `rows` is a constant in each copy, so that the dots stay in registers. The sums do not fit too.
INLINE void multiply(const QuantizedTile *given, const int rows) {
    QuantizedTile tile = *given;  // A copy, which stores cannot alias.
    const int prefetch_step = ceil_div(tile.prefetch.bytes * SEGMENT, tile.depth);
    for (int first = 0; first < tile.depth; first += tile.group) {
        const uint8_t *group = tile.panel;
        const float *operand_scales = tile.operands->scales;
        tile.panel += SCALE_BYTES;
        Ints dots[ROW_PAIRS][OUTPUT_PAIRS] = {0};
        for (int at = first; at < min_int(first + tile.group, tile.depth); at += SEGMENT) {
            prefetch_range(tile.prefetch.from, prefetch_step);
            ROLLED for (int load = 0; load < LOADS; load++, tile.panel += LOAD_DEPTH * PANEL)
                add_load(dots, tile.operands->values[0] + load * LOAD_DEPTH, tile.panel, rows);
            tile.operands++, tile.prefetch.from += prefetch_step;
        }
        UNROLLED for (int row = 0; row < rows; row++)
            UNROLLED for (int half = 0; half < 2; half++) {
                const Ints *two = dots[row / 2] + 2 * half;
                float *out = tile.sums + row * tile.sums_stride + half * LANES;
                vec_store(out, add_group(first ? vec_load(out) : vec_splat(0),
                                         join_halves(two[0], two[1], row % 2),
                                         load_scales(group, half), operand_scales[row]));
            }
    }
}

void multiply_bytes_with_i8mm(const QuantizedTile *tile, int rows) {
#define MULTIPLY(count) multiply(tile, count)
    WITH_CONSTANT_ROWS(rows, QUANTIZED_ROWS, MULTIPLY)
}
#endif
