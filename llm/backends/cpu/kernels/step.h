// Finds a step's tokens. They are numbered from 0, chunk after chunk.
#pragma once

#include "tile.h"

typedef struct {
    int row, position;
} Place;

INLINE Place locate_token(const Step *step, int token) {
    const Chunk *chunk = step->chunks;
    for (; token >= chunk->length; chunk++) token -= chunk->length;
    return (Place){chunk->row, chunk->start + token};
}

INLINE const int32_t *block_table(const Step *step, int row) {
    return step->block_tables + (size_t)row * step->block_tables_stride;
}

// Rows of floats are padded to whole panels.
INLINE float *float_row(void *rows, int row, int width) {
    return (float *)rows + (size_t)row * round_up(width, PANEL);
}
