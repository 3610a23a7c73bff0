// Finds the panels of a packed matrix, whatever the width of its weights.
#pragma once

#include "quantized.h"

// A gated panel holds LANES gates, then their ups.
INLINE int outputs_in_panel(const Matrix *matrix) { return matrix->is_gated ? LANES : PANEL; }

INLINE int panel_count(const Matrix *matrix) {
    return matrix->is_gated ? ceil_div(matrix->outputs, LANES) : ceil_div(matrix->outputs, PANEL);
}

// The matrices of a stack follow each other.
INLINE uint8_t *panel_at(const Matrix *matrix, size_t index) {
    return matrix->panels + index * panel_bytes(matrix->inputs, matrix->bits);
}
