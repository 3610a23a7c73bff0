// Finds the panels of a packed matrix, whatever the width of its weights.
#pragma once

#include "quantized.h"

// A gated panel holds LANES gates, then their ups.
INLINE int outputs_in_panel(const Matrix *matrix) { return matrix->is_gated ? LANES : PANEL; }

INLINE int panel_count(const Matrix *matrix) {
    return matrix->is_gated ? ceil_div(matrix->outputs, LANES) : ceil_div(matrix->outputs, PANEL);
}

INLINE size_t panel_bytes(int depth, int bits) {
    return bits == 16 ? PANEL * depth * sizeof(Bf16) : ceil_div(depth, GROUP) * group_bytes(bits);
}

// The matrices of a stack follow each other.
INLINE uint8_t *panel_at(const Matrix *matrix, size_t index) {
    return matrix->panels + index * panel_bytes(matrix->inputs, matrix->bits);
}
