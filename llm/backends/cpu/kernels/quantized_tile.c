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

// `rows` and `bits` are constants in each copy, so that the dots stay in registers.
INLINE void multiply(const QuantizedTile *tile, const int rows, const int bits) {
    const int quads_in_load = 8 / bits, load_depth = QUAD * quads_in_load;
    const uint8_t *weights = tile->panel;
    const QuantizedSegment *operands = tile->operands;
    // One step of prefetching covers two vectors, so the scales need steps of their own.
    const int steps = tile->depth / load_depth + ceil_div(tile->depth, tile->group);
    const size_t prefetch_step = ceil_div(tile->prefetch.bytes, steps);
    const char *prefetch = tile->prefetch.from;
    float *out = tile->sums;
    const size_t out_stride = tile->sums_stride;
    Vec sums[VECTOR_ROWS][2] = {0};

    for (int left = tile->depth; left > 0; left -= tile->group) {
        const float *operand_scales = operands->scales;
        Ints dots[VECTOR_ROWS][2];
        UNROLLED for (int row = 0; row < rows; row++)
            dots[row][0] = dots[row][1] = (DOT_OFFSET ? operands->biases[row] : 0) + (Ints){0};
        const uint8_t *group = weights;
        weights += SCALE_BYTES;
        const QuantizedSegment *end = operands + min_int(left, tile->group) / SEGMENT;
        do {
            const int8_t *quad = operands->values[0];
            ROLLED for (int load = 0; load < SEGMENT / load_depth; load++) {
                prefetch_two_vectors(prefetch);
                UNROLLED for (int nibble = 0; nibble < quads_in_load; nibble++, quad += QUAD) {
                    Ints low = load_quads(weights, nibble, bits);
                    Ints high = load_quads(weights + sizeof(Vec), nibble, bits);
                    UNROLLED for (int row = 0; row < rows; row++) {
                        Ints quantized = broadcast_quad(quad + row * SEGMENT);
                        dots[row][0] = add_dots(dots[row][0], low, quantized);
                        dots[row][1] = add_dots(dots[row][1], high, quantized);
                    }
                }
                weights += PAIR_BYTES, prefetch += prefetch_step;
            }
        } while (++operands < end);
        prefetch_two_vectors(prefetch);
        prefetch += prefetch_step;

        UNROLLED for (int row = 0; row < rows; row++)
            UNROLLED for (int half = 0; half < 2; half++)
                sums[row][half] = add_group(sums[row][half], dots[row][half],
                                            load_scales(group, half), operand_scales[row]);
    }
    UNROLLED for (int at = 0; at < 2 * rows; at++)
        vec_store(out + at / 2 * out_stride + at % 2 * LANES, sums[at / 2][at % 2]);
}

void unpack_groups(const uint8_t *from, int depth, uint8_t *to, Prefetch prefetch) {
    const int step = ceil_div(prefetch.bytes, depth / (2 * QUAD) + ceil_div(depth, NIBBLE_GROUP));
    for (int first = 0; first < depth; first += NIBBLE_GROUP) {
        prefetch_two_vectors(prefetch.from);
        memcpy(to, from, SCALE_BYTES);
        from += SCALE_BYTES, to += SCALE_BYTES, prefetch.from += step;
        for (int loads = group_depth(first, depth, 4) / (2 * QUAD); loads; loads--) {
            prefetch_two_vectors(prefetch.from);
            UNROLLED for (int at = 0; at < 4; at++, to += sizeof(Vec)) {
                const uint8_t *half = from + at % 2 * sizeof(Vec);
                vec_store(to, (Vec)look_up_nibbles(STORED_LEVELS, half, at / 2));
            }
            from += PAIR_BYTES, prefetch.from += step;
        }
    }
}

// Above VECTOR_ROWS rows, the weights must have 8 bits.
void multiply_quantized_tile(const QuantizedTile *tile, int rows, int bits) {
#if defined(__AMX_TILE__)
    if (rows > VECTOR_ROWS) return multiply_bytes_on_amx(tile, rows);
#elif defined(__ARM_FEATURE_MATMUL_INT8)
    if (rows > 1 && bits == 8) return multiply_bytes_with_i8mm(tile, rows);
#endif
#define MULTIPLY(count) bits == 8 ? multiply(tile, count, 8) : multiply(tile, count, 4)
    WITH_CONSTANT_ROWS(rows, VECTOR_ROWS, MULTIPLY)
}
