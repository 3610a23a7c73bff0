// LoRA adapters. `shrink` multiplies each row by its adapter's A. The base matmul then adds the
// product of that and B to its own sums, before their bias and their activation.
//
// A row without an adapter is never touched, and no sum spans two rows.
#pragma once

#include "activation.h"

// What one adapter adds to one matrix. An adapter is an array of these, one for each matrix.
//
// The parts of a fused matrix each have their own ranks, so B is block-diagonal. Each half of a
// panel keeps only `band` of its columns, which hold all that are not zero.
STRUCT(LowRank,
    const Bf16 *down;  // A, as [rank / LANES][input / 2][LANES][2].
    const Bf16 *up;  // B, as [panel][band / 2][PANEL][2].
    const int32_t *band_starts;  // [panel][half]
    const float *gains;  // DoRA's factor for each output, as [panel][PANEL]. Otherwise NULL.
    int32_t rank;  // A multiple of LANES. 0 if the adapter leaves this matrix alone.
    int32_t band;
);

// The adapters' share of one matmul.
STRUCT(Adaptation,
    const LowRank **adapters;  // By row; NULL for a row without one.
    void *shrunk;  // Each row times its A, in operands, with rows `stride` apart.
    int32_t stride;
    int32_t matrix;  // Its index in every adapter.
);

// Starts loading what `expand_rows` reads first, each part of which lies far from the others.
void prefetch_expansion(const Adaptation *adaptation, int panel, int first, int rows);

// Changes the sums of some rows and one panel, which are [rows][PANEL], by the rows' adapters.
void expand_rows(const Adaptation *adaptation, int panel, int first, int rows, float *sums);
