// Finds a step's tokens and their recurrent state. Tokens are numbered chunk after chunk.
#pragma once

#include "vector.h"

typedef struct {
    const Chunk *chunk;
    int in_chunk, position;
} TokenLocation;

INLINE TokenLocation locate_token(const Step *step, int token) {
    const Chunk *chunk = step->chunks;
    for (; token >= chunk->length; chunk++) token -= chunk->length;
    return (TokenLocation){.chunk = chunk, .in_chunk = token, .position = chunk->start + token};
}

// Where one layer's pieces lie in each recurrent state. Matches `Placement` in layout.py.
STRUCT(Placement, int32_t page, first, per_page, piece_bytes;);

// NULL for NO_STATE.
INLINE float *state_piece(const Step *step, const Placement *placement, int state, int piece) {
    if (state == NO_STATE) return NULL;
    const int index = placement->first + piece;
    const int32_t *pages = step->state_pages + (size_t)state * step->pages_in_state;
    uint8_t *page =
        step->cache + pages[placement->page + index / placement->per_page] * step->page_bytes;
    return (float *)(page + (size_t)(index % placement->per_page) * placement->piece_bytes);
}
