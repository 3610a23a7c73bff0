// Multiplies a quantized tile on the vector registers, or hands a tall one to the matrix registers.
#include "quantized.h"

#define FOR_DOTS(level) (uint8_t)(level + DOT_OFFSET)
static const uint8_t DOT_LEVELS[16] = {LEVELS(FOR_DOTS)};

INLINE Ints look_up_nibbles(const uint8_t levels[16], const uint8_t *from, int nibble) {
    return look_up_bytes(levels, (Ints)((Bits)vec_load(from) >> 4 * nibble & 0x0f0f0f0f));
}

INLINE Ints load_quads(const uint8_t *from, int nibble, const int bits) {
    if (bits == 4) return look_up_nibbles(DOT_LEVELS, from, nibble);
    return (Ints)((Bits)vec_load(from) ^ (DOT_OFFSET - WEIGHT_OFFSET) * 0x01010101u);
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
    const QuantizedGroup *operands = tile->operands;
    const char *prefetch = tile->prefetch;
    // One more step than there are loads, for the scales: a line left out would stall the panel.
    const size_t prefetch_bytes = tile->prefetch_bytes;
    const size_t prefetch_step = ceil_div(prefetch_bytes, loads + 1);
    float *out = tile->sums;
    const size_t out_stride = tile->sums_stride;
    Vec sums[VECTOR_ROWS][2];
    UNROLLED for (int at = 0; at < 2 * rows; at++)
        sums[at / 2][at % 2] =
            tile->add_to_sums ? vec_load(out + at / 2 * out_stride + at % 2 * LANES) : vec_splat(0);

    for (int group = tile->groups; group; group--, operands++) {
        Ints dots[VECTOR_ROWS][2];
        UNROLLED for (int row = 0; row < rows; row++)
            dots[row][0] = dots[row][1] = (DOT_OFFSET ? operands->biases[row] : 0) + (Ints){0};
        const uint8_t *scale_pairs = weights;
        weights += SCALE_BYTES;
        const QuantizedValue *quad = operands->values[0];
        ROLLED for (int load = 0; load < loads; load++, weights += 2 * sizeof(Vec)) {
            prefetch_two_vectors(prefetch + load * prefetch_step);
            UNROLLED for (int nibble = 0; nibble < quads_in_load; nibble++, quad += QUAD) {
                Ints low = load_quads(weights, nibble, bits);
                Ints high = load_quads(weights + sizeof(Vec), nibble, bits);
                UNROLLED for (int part = 0; part < QUAD_PARTS; part++)
                    UNROLLED for (int row = 0; row < rows; row++) {
                        Ints quantized = broadcast_quad(quad + row * GROUP + 2 * part);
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
                const Vec row_scale = vec_splat(operands->scales[row]);
                sums[row][half] = vec_fma(dot * scales[half], row_scale, sums[row][half]);
            }
    }
    UNROLLED for (int at = 0; at < 2 * rows; at++)
        vec_store(out + at / 2 * out_stride + at % 2 * LANES, sums[at / 2][at % 2]);
}

void unpack_groups(const uint8_t *from, int groups, uint8_t *to, const uint8_t *ahead) {
    for (; groups; groups--) {
        memcpy(to, from, SCALE_BYTES);
        prefetch_range((const char *)ahead, SCALE_BYTES);
        from += SCALE_BYTES, ahead += SCALE_BYTES, to += SCALE_BYTES;
        for (int load = 0; load < GROUP / QUAD / 2; load++) {
            prefetch_two_vectors((const char *)ahead);
            UNROLLED for (int at = 0; at < 4; at++, to += sizeof(Vec)) {
                const uint8_t *half = from + at % 2 * sizeof(Vec);
                vec_store(to, (Vec)look_up_nibbles(STORED_LEVELS, half, at / 2));
            }
            from += 2 * sizeof(Vec), ahead += 2 * sizeof(Vec);
        }
    }
}

// Above VECTOR_ROWS rows, the weights must have 8 bits.
void multiply_quantized_tile(const QuantizedTile *tile, int rows, int bits) {
#if defined(__AMX_TILE__)
    if (rows > VECTOR_ROWS) return multiply_bytes_on_amx(tile);
#elif defined(__ARM_FEATURE_MATMUL_INT8)
    if (rows > 1 && bits == 8) return multiply_bytes_with_i8mm(tile, rows);
#endif
#define MULTIPLY(count) bits == 8 ? multiply(tile, count, 8) : multiply(tile, count, 4)
    WITH_CONSTANT_ROWS(rows, VECTOR_ROWS, MULTIPLY)
}
