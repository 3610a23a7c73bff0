// The one multiplication that matmuls and attention are made of, and its two layouts.
//
// Weights lie in panels of PANEL outputs:  [depth / 2][PANEL][2]
// Operands lie in groups of TILE_ROWS:     [depth / STRIP][TILE_ROWS][STRIP]
//
// Both are read front to back. Each output has a lane to itself and sums over the depth in
// order, so its value cannot depend on how many rows share the tile.
#pragma once

#include "vector.h"

enum { PANEL = 2 * LANES, STRIP = BLOCK_TOKENS, PAIR_BYTES = 2 * PANEL * sizeof(Bf16) };

typedef struct {
    const Operand *operands;
    const Bf16 *panel;
    int depth;  // Even.
    // A paged panel: its strip s starts at panel + pages[s] * page_stride.
    const int32_t *pages;
    size_t page_stride;
    float *sums;  // [rows][PANEL], with rows sums_stride apart.
    int sums_stride;
    bool add_to_sums;
    // Memory to fetch meanwhile: this many bytes, at most PAIR_BYTES, for each pair of depth.
    const void *prefetch;
    int prefetch_bytes;
} Tile;

void multiply_tile(const Tile *tile, int rows);

INLINE size_t panel_index(int output, int at, int depth) {
    return (size_t)(output / PANEL) * PANEL * depth + at / 2 * 2 * PANEL + output % PANEL * 2 +
           at % 2;
}

INLINE size_t operand_index(unsigned row, unsigned at, int depth) {
    return (size_t)(row / TILE_ROWS) * TILE_ROWS * round_up(depth, STRIP) +
           at / STRIP * STRIP * TILE_ROWS + row % TILE_ROWS * STRIP + at % STRIP;
}

// Writes `count` values, at most LANES, into a row of operands from column `at`.
INLINE void store_operands(Operand *operands, int depth, int row, int at, Vec values, int count) {
    if (count >= LANES && at % LANES == 0)
        vec_store_operands(operands + operand_index(row, at, depth), values);
    else
        for (int lane = 0; lane < min_int(count, LANES); lane++)
            operands[operand_index(row, at + lane, depth)] = to_operand(values[lane]);
}
