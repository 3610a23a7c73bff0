// Finds the panels of a packed matrix and the slices of its depth, whatever its weights' form.
#pragma once

#include "quantized.h"

enum { SLICE_DEPTH = 3 * MAX_GROUP };
enum { SUPERBLOCK = MAX_GROUP, UNIT = 32 };  // See coded.h.

// A gated panel holds LANES gates, then their ups.
INLINE int outputs_in_panel(const Matrix *matrix) { return matrix->is_gated ? LANES : PANEL; }

INLINE int panel_count(const Matrix *matrix) {
    return matrix->is_gated ? ceil_div(matrix->outputs, LANES) : ceil_div(matrix->outputs, PANEL);
}

// The row of the unpacked matrix that an output of a panel has, or -1 if it only pads the panel.
INLINE int row_of_output(const Matrix *matrix, int panel, int output) {
    const int run = outputs_in_panel(matrix), in_section = panel * run + output % run;
    return in_section < matrix->outputs ? output / run * matrix->outputs + in_section : -1;
}

INLINE int headers_bytes(const Coding *coding, int depth) {
    return ceil_div(depth, SUPERBLOCK) * coding->header_words * PAIR_BYTES;
}

// The size of some whole slices of a panel.
INLINE size_t bytes_for_depth(const Matrix *matrix, int depth) {
    const Coding *coding = matrix->coding;
    if (!coding) return panel_bytes(depth, matrix->bits);
    return headers_bytes(coding, depth) + (size_t)depth / UNIT * coding->bits * PAIR_BYTES;
}

// The matrices of a stack follow each other.
INLINE uint8_t *panel_at(const Matrix *matrix, size_t index) {
    return matrix->panels + index * bytes_for_depth(matrix, matrix->inputs);
}

INLINE int slice_count(const Matrix *matrix) { return ceil_div(matrix->inputs, SLICE_DEPTH); }

// Slices hold whole groups, and differ by at most one.
INLINE int slice_start(const Matrix *matrix, int slice) {
    const int groups = ceil_div(matrix->inputs, MAX_GROUP);
    return min_int(matrix->inputs, slice * groups / slice_count(matrix) * MAX_GROUP);
}
