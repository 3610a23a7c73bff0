// Reads and writes activations, which lie either in rows of floats or in tiles of operands.
//
// A matmul reads operands and writes floats. The other kernels read both. Whole buffers of floats
// pad their rows to whole panels.
#pragma once

#include "tile.h"

INLINE float *float_row(const Activation *x, int row) {
    return (float *)x->data + (size_t)row * x->stride;
}

// Loads `count` values, at most LANES, from column `at` on. The other lanes are zero.
INLINE Vec load_columns(const Activation *x, int row, int at, int count) {
    if (x->stride) return vec_load_some(float_row(x, row) + at, count, 0);
    const Operand *operands = x->data;
    if (count >= LANES && at % LANES == 0)
        return vec_load_operands(operands + operand_index(row, at, x->width));
    Vec values = vec_splat(0);
    for (int lane = 0; lane < min_int(count, LANES); lane++)
        values[lane] = from_operand(operands[operand_index(row, at + lane, x->width)]);
    return values;
}

// Stores `count` values, at most LANES, from column `at` on.
INLINE void store_columns(const Activation *x, int row, int at, Vec values, int count) {
    if (x->stride)
        vec_store_some(float_row(x, row) + at, values, count);
    else
        store_operands(x->data, x->width, row, at, values, count);
}

// Copies some of a row's columns to an array of floats.
INLINE void read_columns(const Activation *x, int row, int first, int count, float *to) {
    for (int at = 0; at < count; at += LANES)
        vec_store_some(to + at, load_columns(x, row, first + at, count - at), count - at);
}

// Starts loading some of a row's columns into the cache, if they are floats.
INLINE void prefetch_columns(const Activation *x, int row, int first, int count) {
    for (int at = 0; x->stride && at < count; at += CACHE_LINE / sizeof(float))
        __builtin_prefetch(float_row(x, row) + first + at, 0, INTO_L2);
}

INLINE float sum_of_squares(const Activation *x, int row, int first, int count) {
    Vec squares = vec_splat(0);
    for (int at = 0; at < count; at += LANES) {
        Vec values = load_columns(x, row, first + at, count - at);
        squares = vec_fma(values, values, squares);
    }
    return vec_sum(squares);
}

INLINE void copy_row(const Activation *from, int from_row, const Activation *to, int to_row,
                     float scale) {
    const Activation source = *from, target = *to;  // Copies, which stores cannot alias.
    for (int at = 0, left = source.width; left > 0; at += LANES, left -= LANES)
        store_columns(&target, to_row, at, load_columns(&source, from_row, at, left) * scale, left);
}
