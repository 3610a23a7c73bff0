// Quantized weights and operands, and their multiplication.
//
// The depth is padded to whole segments. A row has a scale for each group of segments, so no scale
// spans two rows. The last group may be shorter than the others.
//
// Weights lie in panels:  [group][scales as pairs of bf16, then [its depth / QUAD][PANEL][QUAD]]
// With 4 bits, a byte holds two indexes into LEVELS, for this quad of the depth and the next.
// Operands lie in tiles:  [depth / SEGMENT], each a QuantizedSegment
#pragma once

#include "dot.h"
#include "tile.h"

enum { SEGMENT = 64, MAX_GROUP = 4 * SEGMENT, QUAD = 4, SCALE_BYTES = PANEL * sizeof(Bf16) };
#if defined(__AMX_TILE__)
// The matrix registers take signed weights, and pay only above VECTOR_ROWS rows.
enum { QUANTIZED_ROWS = TILE_ROWS, VECTOR_ROWS = 4, PACKED_ROWS = VECTOR_ROWS, WEIGHT_OFFSET = 0 };
// Scaling each segment would take them longer than multiplying it.
enum { NIBBLE_GROUP = 2 * SEGMENT };
#else
// A tile needs vector registers for its integer dots as well as for its sums.
enum { QUANTIZED_ROWS = TILE_ROWS > 6 ? TILE_ROWS / 2 : TILE_ROWS };
enum { VECTOR_ROWS = QUANTIZED_ROWS, PACKED_ROWS = 3 * VECTOR_ROWS, WEIGHT_OFFSET = DOT_OFFSET };
enum { NIBBLE_GROUP = SEGMENT };
#endif

// Denser near zero, for the bell curve that rotated weights follow.
#define LEVELS(L) \
    L(-127), L(-101), L(-80), L(-62), L(-47), L(-33), L(-20), L(-7), \
    L(6), L(19), L(32), L(46), L(61), L(78), L(98), L(122)

#define AS_STORED(level) (uint8_t)(level + WEIGHT_OFFSET)
static const uint8_t STORED_LEVELS[16] = {LEVELS(AS_STORED)};

// One segment of each row of a tile. Only a group's first segment has scales and biases.
typedef struct {
    int8_t values[QUANTIZED_ROWS][SEGMENT];
    float scales[QUANTIZED_ROWS];
    int32_t biases[QUANTIZED_ROWS];  // They cancel DOT_OFFSET.
} QuantizedSegment;

typedef struct {
    const QuantizedSegment *operands;
    const uint8_t *panel;
    int depth, group;  // Both are multiples of SEGMENT.
    float *sums;  // [QUANTIZED_ROWS][PANEL], with rows sums_stride apart.
    int sums_stride;
    Prefetch prefetch;
} QuantizedTile;

void multiply_quantized_tile(const QuantizedTile *tile, int rows, int bits);
void multiply_bytes_on_amx(const QuantizedTile *tile, int rows);
void multiply_bytes_with_i8mm(const QuantizedTile *tile, int rows);
// Writes 4-bit weights as 8-bit ones.
void unpack_groups(const uint8_t *from, int depth, uint8_t *to, Prefetch prefetch);

// Scaling takes time, which wide groups save. They cost accuracy, of which 4 bits have little.
INLINE int widest_group(int bits) { return bits == 8 ? MAX_GROUP : NIBBLE_GROUP; }

// The depth of the group that starts at `first`.
INLINE int group_depth(int first, int depth, int bits) {
    return min_int(widest_group(bits), round_up(depth - first, SEGMENT));
}

INLINE size_t panel_bytes(int depth, int bits) {
    if (bits == 16) return PANEL * depth * sizeof(Bf16);
    const int groups = bits == 8 ? ceil_div(depth, MAX_GROUP) : ceil_div(depth, NIBBLE_GROUP);
    return groups * SCALE_BYTES + round_up(depth, SEGMENT) * (PANEL * bits / 8);
}

INLINE size_t segment_index(unsigned row, int at, int depth) {
    return (size_t)(row / QUANTIZED_ROWS) * ceil_div(depth, SEGMENT) + at / SEGMENT;
}

// In a group of a panel.
INLINE int scale_index(int output) { return output % LANES * 2 + output / LANES; }

INLINE int weight_index(int output, int at, int bits) {
    return SCALE_BYTES + (at / QUAD * bits / 8 * PANEL + output) * QUAD + at % QUAD;
}

// The scales of one half of a panel's outputs.
INLINE Vec load_scales(const uint8_t *group, int half) {
    const Bits pairs = (Bits)vec_load(group);
    return (Vec)(half ? pairs & 0xffff0000 : pairs << 16);
}

// Every way to multiply ends a group with this, so all give the same bits.
INLINE Vec add_group(Vec sums, Ints dots, Vec weight_scales, float operand_scale) {
    const Vec scaled = __builtin_convertvector(dots, Vec) * weight_scales;
    return vec_fma(scaled, vec_splat(operand_scale), sums);
}
