// The one multiplication that matmuls and attention are made of, and its two layouts.
//
// Weights lie in panels of PANEL outputs:  [depth / 2][PANEL][2]
// Operands, the activations in the type that this build multiplies, lie in tiles of
// TILE_ROWS rows:                          [depth / STRIP][TILE_ROWS][STRIP]
//
// Both are read front to back. Each output has a lane to itself and sums over the depth in
// order, so its value cannot depend on how many rows share the tile.
#pragma once

#include "vector.h"

enum { PANEL = 2 * LANES, STRIP = PAGE_TOKENS, PAIR_BYTES = 2 * PANEL * sizeof(Bf16) };
enum { CACHE_LINE = 64, INTO_L2 = 2 };

// Memory to prefetch, evenly over the time of some other work.
typedef struct {
    const char *from;
    int bytes;
} Prefetch;

typedef struct {
    const Operand *operands;
    const Bf16 *panel;
    int depth;  // Even.
    // A paged panel: its strip s starts page_offset bytes into pages[s], as its prefetch does.
    const uint8_t *const *pages, *const *prefetch_pages;
    size_t page_offset;
    float *sums;  // [TILE_ROWS][PANEL], with rows sums_stride apart. Unused rows may change.
    int sums_stride;
    // Memory to prefetch while multiplying: this many bytes for each pair of depth.
    // It is at most PAIR_BYTES.
    const void *prefetch;
    int prefetch_bytes;
} Tile;

void multiply_tile(const Tile *tile, int rows);

// Calls `function` with a constant equal to `rows`, so that the compiler makes a copy for each.
#define FOR_ROWS(count, most, function)     \
    case count:                             \
        if (count <= most) function(count); \
        break;
#define WITH_CONSTANT_ROWS(rows, most, f)                                 \
    switch (rows) {                                                       \
        FOR_ROWS(1, most, f) FOR_ROWS(2, most, f) FOR_ROWS(3, most, f)    \
        FOR_ROWS(4, most, f) FOR_ROWS(5, most, f) FOR_ROWS(6, most, f)    \
        FOR_ROWS(7, most, f) FOR_ROWS(8, most, f) FOR_ROWS(9, most, f)    \
        FOR_ROWS(10, most, f) FOR_ROWS(11, most, f) FOR_ROWS(12, most, f) \
    }

INLINE void prefetch_two_vectors(const char *from) {
    UNROLLED for (int line = 0; line < PAIR_BYTES; line += CACHE_LINE)
        __builtin_prefetch(from + line, 0, INTO_L2);
}

INLINE void prefetch_range(const char *from, int bytes) {
    for (int line = 0; line < bytes; line += CACHE_LINE)
        __builtin_prefetch(from + line, 0, INTO_L2);
}

INLINE size_t panel_index(int output, int at, int depth) {
    return (size_t)(output / PANEL) * PANEL * depth + at / 2 * 2 * PANEL + output % PANEL * 2 +
           at % 2;
}

// Tiles that lie a large power of two apart would compete for the same sets of the L2 cache.
enum { ALIASING_DEPTH = 1024, DEPTH_PADDING = 3 * STRIP };

INLINE size_t operand_index(unsigned row, unsigned at, unsigned depth) {
    const size_t padded =
        depth % ALIASING_DEPTH ? (unsigned)round_up(depth, STRIP) : depth + DEPTH_PADDING;
    return row / TILE_ROWS * TILE_ROWS * padded + at / STRIP * STRIP * TILE_ROWS +
           row % TILE_ROWS * STRIP + at % STRIP;
}

// Cuts `rows` into about equal blocks of at most `most_tiles` tiles, and returns their size.
INLINE int even_block_rows(int rows, int most_tiles) {
    const int tiles = max_int(1, ceil_div(rows, TILE_ROWS));
    return ceil_div(tiles, ceil_div(tiles, most_tiles)) * TILE_ROWS;
}

// Writes `count` values, at most LANES, into a row of operands from column `at`.
INLINE void store_operands(Operand *operands, int depth, int row, int at, Vec values, int count) {
    if (count >= LANES && at % LANES == 0)
        vec_store_operands(operands + operand_index(row, at, depth), values);
    else
        for (int lane = 0; lane < min_int(count, LANES); lane++)
            operands[operand_index(row, at + lane, depth)] = to_operand(values[lane]);
}
