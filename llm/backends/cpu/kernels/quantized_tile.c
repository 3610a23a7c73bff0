#include "quantized.h"

enum { ROW_STRIDE = sizeof(QuantizedActivation) / sizeof(QuantizedValue) };

INLINE Ints load_quads(const uint8_t *from, int nibble, const int bits) {
    Bits bytes = (Bits)vec_load(from);
    if (bits == 8) return (Ints)bytes;
    return look_up_bytes(STORED_LEVELS, (Ints)(bytes >> 4 * nibble & 0x0f0f0f0f));
}

INLINE Ints broadcast_quad(const QuantizedValue *from) {
    int32_t word;
    memcpy(&word, from, sizeof word);
    return word + (Ints){0};
}

// `rows` and `bits` are constants in each copy, so that the dots stay in registers.
INLINE void multiply(const QuantizedTile *tile, const int rows, const int bits) {
    const int quads_in_load = 8 / bits, loads = GROUP / QUAD / quads_in_load;
    const uint8_t *weights = tile->panel;
    const QuantizedActivation *operands = tile->operands;
    const char *prefetch = tile->prefetch;
    // One more step than there are loads, for the scales: a line left out would stall the panel.
    const size_t prefetch_bytes = tile->prefetch_bytes;
    const size_t prefetch_step = ceil_div(prefetch_bytes, loads + 1);
    Vec sums[QUANTIZED_ROWS][2] = {0};

    for (int group = tile->groups; group; group--, operands += QUANTIZED_ROWS) {
        Ints dots[QUANTIZED_ROWS][2];
        UNROLLED for (int row = 0; row < rows; row++)
            dots[row][0] = dots[row][1] = (WEIGHT_OFFSET ? operands[row].bias : 0) + (Ints){0};
        const uint8_t *scale_pairs = weights;
        weights += SCALE_BYTES;
        const QuantizedValue *quad = operands->values;
        ROLLED for (int load = 0; load < loads; load++, weights += 2 * sizeof(Vec)) {
            prefetch_two_vectors(prefetch + load * prefetch_step);
            UNROLLED for (int nibble = 0; nibble < quads_in_load; nibble++, quad += QUAD) {
                Ints low = load_quads(weights, nibble, bits);
                Ints high = load_quads(weights + sizeof(Vec), nibble, bits);
                UNROLLED for (int part = 0; part < QUAD_PARTS; part++)
                    UNROLLED for (int row = 0; row < rows; row++) {
                        Ints quantized = broadcast_quad(quad + row * ROW_STRIDE + 2 * part);
                        dots[row][0] = add_dots(dots[row][0], quad_part(low, part), quantized);
                        dots[row][1] = add_dots(dots[row][1], quad_part(high, part), quantized);
                    }
            }
        }
        prefetch_two_vectors(prefetch + loads * prefetch_step);
        prefetch += prefetch_bytes;

        Bits pairs = (Bits)vec_load(scale_pairs);
        Vec scales[2] = {(Vec)(pairs << 16), (Vec)(pairs & 0xffff0000)};
        UNROLLED for (int row = 0; row < rows; row++)
            UNROLLED for (int half = 0; half < 2; half++) {
                Vec dot = __builtin_convertvector(dots[row][half], Vec);
                sums[row][half] = vec_fma(dot, scales[half] * operands[row].scale, sums[row][half]);
            }
    }
    float *out = tile->sums;
    UNROLLED for (int at = 0; at < 2 * rows; at++)
        vec_store(out + at * LANES, sums[at / 2][at % 2]);
}

void multiply_quantized_tile(const QuantizedTile *tile, int rows, int bits) {
#define MULTIPLY(count) bits == 8 ? multiply(tile, count, 8) : multiply(tile, count, 4)
    WITH_CONSTANT_ROWS(rows, QUANTIZED_ROWS, MULTIPLY)
}
