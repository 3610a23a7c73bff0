// Multiplies a tile on the matrix registers: 0 to 3 hold sums, 4 and 5 operands, 6 and 7 weights.
//
// They round otherwise than the vector instructions, so even a single row is multiplied here.
#if defined(__AMX_TILE__)
#include "tile.h"

enum { OPERAND_ROW_BYTES = STRIP * sizeof(Operand), STRIP_PAIRS = STRIP / 2 };

INLINE void add_strip(const Operand *operands, size_t stride, const Bf16 *weights,
                      const bool is_tall) {
    AMX_LOAD(6, weights, PAIR_BYTES);
    AMX_STREAM(4, operands, stride);
    AMX_ADD_PRODUCTS(0, 4, 6);
    AMX_LOAD(7, weights + PANEL, PAIR_BYTES);
    AMX_ADD_PRODUCTS(1, 4, 7);
    if (!is_tall) return;
    AMX_STREAM(5, operands + AMX_ROWS * STRIP, stride);
    AMX_ADD_PRODUCTS(2, 5, 6);
    AMX_ADD_PRODUCTS(3, 5, 7);
}

// What lies past the depth may be a NaN, so the last strip is copied and padded with zeros.
INLINE void add_short_strip(const Operand *operands, const Bf16 *weights, int rows, int depth,
                            const bool is_tall) {
    __m512i own_operands[TILE_ROWS], own_weights[STRIP];
    for (int row = 0; row < rows; row++)
        own_operands[row] = _mm512_maskz_loadu_epi16((1u << depth) - 1, operands + row * STRIP);
    for (int at = 0; at < STRIP; at++)
        own_weights[at] = at < depth ? _mm512_loadu_si512(weights + at * PANEL) : (__m512i){0};
    add_strip((const Operand *)own_operands, OPERAND_ROW_BYTES, (const Bf16 *)own_weights, is_tall);
}

// It writes whole registers of sums, so those past `rows` are overwritten with junk.
INLINE void multiply(const Tile *tile, int rows, const bool is_tall) {
    const size_t sums_stride = tile->sums_stride * sizeof(float);
    float *upper = tile->sums, *lower = upper + AMX_ROWS * tile->sums_stride;
    AMX_ZERO(0);
    AMX_ZERO(1);
    if (is_tall) AMX_ZERO(2);
    if (is_tall) AMX_ZERO(3);

    const Tile own = *tile;  // The assembly makes the compiler forget all that is in memory.
    // A single row is repeated, rather than fifteen unused ones fetched.
    const size_t operand_stride = rows == 1 ? 0 : OPERAND_ROW_BYTES;
    const int prefetch_bytes = own.prefetch_bytes * STRIP_PAIRS;
    const char *prefetch = own.prefetch;
    for (int strip = 0; strip * STRIP < own.depth; strip++, prefetch += prefetch_bytes) {
        const Bf16 *weights = own.pages ? (const Bf16 *)(own.pages[strip] + own.page_offset)
                                        : own.panel + (size_t)strip * STRIP * PANEL;
        if (own.pages) prefetch = (const char *)(own.prefetch_pages[strip] + own.page_offset);
        prefetch_range(prefetch, prefetch_bytes);
        const Operand *operands = own.operands + strip * STRIP * TILE_ROWS;
        const int left = own.depth - strip * STRIP;
        if (left >= STRIP)
            add_strip(operands, operand_stride, weights, is_tall);
        else
            add_short_strip(operands, weights, rows, left, is_tall);
    }

    AMX_STORE(0, upper, sums_stride);
    AMX_STORE(1, upper + LANES, sums_stride);
    if (is_tall) AMX_STORE(2, lower, sums_stride);
    if (is_tall) AMX_STORE(3, lower + LANES, sums_stride);
}

void multiply_tile(const Tile *tile, int rows) {
    rows > AMX_ROWS ? multiply(tile, rows, true) : multiply(tile, rows, false);
}
#endif
