// Multiplies a tile on the vector registers.
#if !defined(__AMX_TILE__)
#include "tile.h"

_Static_assert(TILE_ROWS <= 12, "WITH_CONSTANT_ROWS lacks cases");

enum { STRIPS_AHEAD = 4 };

// A block's operands can outgrow the L2 cache. Each call fetches what one step of the loop reads.
INLINE void prefetch_operands(const Operand *from) {
    UNROLLED for (size_t at = 0; at < 2 * TILE_ROWS * sizeof(Operand); at += CACHE_LINE)
        __builtin_prefetch((const char *)from + at);
}

// `rows` is a constant in each copy, so that the sums stay in registers.
INLINE void multiply(const Tile *tile, const int rows) {
    Vec sums[TILE_ROWS][2] = {0};
    const char *prefetch = tile->prefetch;
    const size_t prefetch_bytes = tile->prefetch_bytes;
    for (int strip = 0; strip * STRIP < tile->depth; strip++) {
        const Bf16 *weights = tile->pages ? (const Bf16 *)(tile->pages[strip] + tile->page_offset)
                                          : tile->panel + (size_t)strip * STRIP * PANEL;
        if (tile->pages) prefetch = (const char *)(tile->prefetch_pages[strip] + tile->page_offset);
        const Operand *pair = tile->operands + strip * STRIP * TILE_ROWS;
        const Operand *end = pair + min_int(STRIP, tile->depth - strip * STRIP);
        const Operand *later = pair + STRIPS_AHEAD * STRIP * TILE_ROWS;
        for (; pair < end; pair += 2, weights += 2 * PANEL, prefetch += prefetch_bytes) {
            prefetch_two_vectors(prefetch);
            if (rows == TILE_ROWS) prefetch_operands(later);
            later += 2 * TILE_ROWS;
            UNROLLED for (int part = 0; part < PARTS; part++) {
                Vec low = load_weights(weights, part), high = load_weights(weights + PANEL, part);
                UNROLLED for (int row = 0; row < rows; row++) {
                    Vec operands = broadcast_operands(pair + row * STRIP, part);
                    sums[row][0] = add_products(sums[row][0], low, operands);
                    sums[row][1] = add_products(sums[row][1], high, operands);
                }
            }
        }
    }

    float *out = tile->sums;
    const size_t out_stride = tile->sums_stride;
    UNROLLED for (int row = 0; row < rows; row++)
        UNROLLED for (int half = 0; half < 2; half++)
            vec_store(out + row * out_stride + half * LANES, sums[row][half]);
}

void multiply_tile(const Tile *tile, int rows) {
#define MULTIPLY(count) multiply(tile, count)
    WITH_CONSTANT_ROWS(rows, TILE_ROWS, MULTIPLY)
}
#endif
