// Multiplies rows of operands by a slice of float16 or E4M3 codes, in float32, which holds both.
#include "coded.h"

INLINE Vec splat_operand(const Operand *pair, int part) {
    if (PARTS == 2) return broadcast_operands(pair, part);
    const Bits both = (Bits)broadcast_operands(pair, part);
    return (Vec)(part ? both & 0xffff0000 : both << 16);
}

// `rows` and `bits` are constants in each copy, so that the products stay in registers.
INLINE void multiply(const CodedSlice *slice, const Operand *operands, float *sums,
                     Prefetch prefetch, const int rows, const int bits) {
    const int group = slice->coding->group, half_bytes = LANES * bits / 8;
    const int prefetch_step = ceil_div(prefetch.bytes, slice->depth / 2);
    const uint8_t *codes = slice->codes;
    memset(sums, 0, rows * PANEL * sizeof(float));
    for (int first = 0; first < slice->depth; first += group) {
        Vec products[CODED_ROWS][2] = {0};
        for (int strip = first; strip < min_int(first + group, slice->depth); strip += STRIP) {
            const Operand *pair = operands + strip * TILE_ROWS, *end = pair + STRIP;
            ROLLED for (; pair < end; pair += 2, prefetch.from += prefetch_step) {
                prefetch_range(prefetch.from, 4 * half_bytes);
                UNROLLED for (int part = 0; part < 2; part++, codes += 2 * half_bytes) {
                    const Vec low = load_small_floats(codes, bits);
                    const Vec high = load_small_floats(codes + half_bytes, bits);
                    UNROLLED for (int row = 0; row < rows; row++) {
                        const Vec operand = splat_operand(pair + row * STRIP, part);
                        products[row][0] = vec_fma(low, operand, products[row][0]);
                        products[row][1] = vec_fma(high, operand, products[row][1]);
                    }
                }
            }
        }
        UNROLLED for (int at = 0; at < 2 * rows; at++) {
            const Vec scale = slice->scales[first / group][at % 2] * float_shortfall(bits);
            float *sum = sums + at * LANES;
            vec_store(sum, vec_fma(products[at / 2][at % 2], scale, vec_load(sum)));
        }
    }
}

void multiply_float_tile(const CodedSlice *slice, const Operand *operands, int rows, float *sums,
                         Prefetch prefetch) {
#define MULTIPLY(count)                                                              \
    slice->coding->bits == 16 ? multiply(slice, operands, sums, prefetch, count, 16) \
                              : multiply(slice, operands, sums, prefetch, count, 8)
    WITH_CONSTANT_ROWS(rows, CODED_ROWS, MULTIPLY)
}
