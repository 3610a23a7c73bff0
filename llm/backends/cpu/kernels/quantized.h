// Quantized weights and operands, and their multiplication.
//
// Both are cut along the depth into groups, each with its own scale, so no scale spans two rows.
// A group is first rotated by a Hadamard matrix. That leaves its dot products as they were, and
// spreads an outlier, which would otherwise take the whole range, over all its values.
//
// Weights lie in panels:  [depth / GROUP][scales as pairs of bf16, then [GROUP / 4][PANEL][4]]
// With 4 bits, a byte holds two indexes into LEVELS, for this quad of the depth and the next.
// Operands lie in tiles:  [depth / GROUP], each a QuantizedGroup
#pragma once

#include "tile.h"

#if defined(__AVX512VNNI__) || defined(__AVXVNNI__) || defined(__ARM_FEATURE_DOTPROD)
#include "dot_bytes.h"
#else
#include "dot_widened.h"
#endif

enum { GROUP = 64, GROUP_VECS = GROUP / LANES, QUAD = 4, SCALE_BYTES = PANEL * sizeof(Bf16) };
// A tile needs vector registers for its integer dots as well as for its sums.
#if defined(__AMX_TILE__)
// The matrix registers take signed weights, and pay only above VECTOR_ROWS rows.
enum { QUANTIZED_ROWS = AMX_ROWS, VECTOR_ROWS = 6, PACKED_ROWS = VECTOR_ROWS, WEIGHT_OFFSET = 0 };
#else
enum { QUANTIZED_ROWS = TILE_ROWS > 6 ? TILE_ROWS / 2 : TILE_ROWS };
enum { VECTOR_ROWS = QUANTIZED_ROWS, PACKED_ROWS = 3 * VECTOR_ROWS, WEIGHT_OFFSET = DOT_OFFSET };
#endif

// Denser near zero, for the bell curve that rotated weights follow.
#define LEVELS(L) \
    L(-127), L(-101), L(-80), L(-62), L(-47), L(-33), L(-20), L(-7), \
    L(6), L(19), L(32), L(46), L(61), L(78), L(98), L(122)

#define AS_STORED(level) (uint8_t)(level + WEIGHT_OFFSET)
static const uint8_t STORED_LEVELS[16] = {LEVELS(AS_STORED)};

// One group of each row of a tile.
typedef struct {
    QuantizedValue values[QUANTIZED_ROWS][GROUP];
    float scales[QUANTIZED_ROWS];
    int32_t biases[QUANTIZED_ROWS];  // They cancel DOT_OFFSET.
} QuantizedGroup;

typedef struct {
    const QuantizedGroup *operands;
    const uint8_t *panel;
    int groups;
    float *sums;  // [QUANTIZED_ROWS][PANEL], with rows sums_stride apart. Unused rows may change.
    int sums_stride;
    bool add_to_sums;
    const void *prefetch;
    int prefetch_bytes;  // For each group.
} QuantizedTile;

void multiply_quantized_tile(const QuantizedTile *tile, int rows, int bits);
void multiply_bytes_on_amx(const QuantizedTile *tile);
void multiply_bytes_with_i8mm(const QuantizedTile *tile, int rows);
// Writes groups of 4-bit weights as 8-bit ones, and prefetches as many from `ahead`.
void unpack_groups(const uint8_t *from, int groups, uint8_t *to, const uint8_t *ahead);

INLINE int group_bytes(int bits) { return SCALE_BYTES + PANEL * GROUP * bits / 8; }

INLINE size_t group_index(unsigned row, int group, int depth) {
    return (size_t)(row / QUANTIZED_ROWS) * ceil_div(depth, GROUP) + group;
}

// In a group of a panel.
INLINE int scale_index(int output) { return output % LANES * 2 + output / LANES; }

INLINE int weight_index(int output, int at, int bits) {
    return SCALE_BYTES + (at / QUAD * bits / 8 * PANEL + output) * QUAD + byte_in_quad(at % QUAD);
}

// Done twice, it multiplies by GROUP.
INLINE void rotate_group(Vec group[GROUP_VECS]) {
    UNROLLED for (int distance = 1; distance < LANES; distance *= 2) {
        const Vec signs = (Vec)((Bits)vec_splat(1) | (lane_numbers() / distance) << 31);
        UNROLLED for (int v = 0; v < GROUP_VECS; v++)
            group[v] = vec_fma(group[v], signs, vec_swap(group[v], distance));
    }
    UNROLLED for (int distance = 1; distance < GROUP_VECS; distance *= 2)
        UNROLLED for (int v = 0; v < GROUP_VECS; v++)
            if (v & distance) {
                Vec first = group[v - distance], second = group[v];
                group[v - distance] = first + second;
                group[v] = first - second;
            }
}

// Never zero, so that it can be divided by.
INLINE float largest_magnitude(const Vec group[GROUP_VECS]) {
    Vec largest = vec_splat(1e-30f);
    UNROLLED for (int v = 0; v < GROUP_VECS; v++)
        largest = vec_max(largest, (Vec)((Bits)group[v] & 0x7fffffff));
    return vec_largest(largest);
}
