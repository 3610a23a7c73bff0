// Multiplies a quantized tile with Arm's SMMLA, which takes two rows, two outputs and two quads.
//
// Both layouts are those of the dot-product instructions, so each is interleaved as it is loaded.
// Dots are exact, so the sums have the same bits as those from quantized_tile.c.
#if defined(__ARM_FEATURE_MATMUL_INT8)
#include "quantized.h"

enum { ROW_PAIRS = (QUANTIZED_ROWS + 1) / 2, OUTPUT_PAIRS = PANEL / 2 };
enum { QUAD_ROW_BYTES = PANEL * QUAD, LOAD_DEPTH = sizeof(Vec), LOADS = GROUP / LOAD_DEPTH };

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
INLINE void add_load(Ints dots[ROW_PAIRS][OUTPUT_PAIRS], const QuantizedValue *values,
                     const uint8_t *weights, const int rows) {
    UNROLLED for (int half = 0; half < 2; half++)
        UNROLLED for (int outputs = 0; outputs < OUTPUT_PAIRS; outputs++) {
            const Ints pair = load_output_pair(weights + 2 * half * QUAD_ROW_BYTES, outputs);
            UNROLLED for (int row = 0; row < rows; row += 2) {
                // An odd last row is paired with itself.
                const Ints upper = (Ints)vec_load(values + row * GROUP);
                const Ints lower = (Ints)vec_load(values + min_int(row + 1, rows - 1) * GROUP);
                const Ints both = join_halves(upper, lower, half);
                Ints *to = &dots[row / 2][outputs];
                *to = vmmlaq_s32(*to, (int8x16_t)both, (int8x16_t)pair);
            }
        }
}

// `rows` is a constant in each copy, so that the dots stay in registers. The sums do not fit too.
INLINE void multiply(const QuantizedTile *given, const int rows) {
    const QuantizedTile tile = *given;  // A copy, which stores cannot alias.
    if (!tile.add_to_sums)
        UNROLLED for (int row = 0; row < rows; row++)
            memset(tile.sums + row * tile.sums_stride, 0, PANEL * sizeof(float));

    for (int group = 0; group < tile.groups; group++) {
        const uint8_t *panel = tile.panel + group * group_bytes(8);
        const QuantizedGroup *operands = tile.operands + group;
        prefetch_range((const char *)tile.prefetch + group * tile.prefetch_bytes,
                       tile.prefetch_bytes);
        Ints dots[ROW_PAIRS][OUTPUT_PAIRS] = {0};
        ROLLED for (int load = 0; load < LOADS; load++)
            add_load(dots, operands->values[0] + load * LOAD_DEPTH,
                     panel + SCALE_BYTES + load * LOAD_DEPTH * PANEL, rows);

        const Bits pairs = (Bits)vec_load(panel);
        const Vec scales[2] = {(Vec)(pairs << 16), (Vec)(pairs & 0xffff0000)};
        UNROLLED for (int row = 0; row < rows; row++)
            UNROLLED for (int half = 0; half < 2; half++) {
                const Ints *two = dots[row / 2] + 2 * half;
                const Vec dot = __builtin_convertvector(join_halves(two[0], two[1], row % 2), Vec);
                const Vec row_scale = vec_splat(operands->scales[row]);
                float *out = tile.sums + row * tile.sums_stride + half * LANES;
                vec_store(out, vec_fma(dot * scales[half], row_scale, vec_load(out)));
            }
    }
}

void multiply_bytes_with_i8mm(const QuantizedTile *tile, int rows) {
#define MULTIPLY(count) multiply(tile, count)
    WITH_CONSTANT_ROWS(rows, QUANTIZED_ROWS, MULTIPLY)
}
#endif
