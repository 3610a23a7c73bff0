// The compiler's own vectors, for any little-endian processor.
#pragma once

enum { LANES = 4, TILE_ROWS = 4 };

typedef float Vec __attribute__((vector_size(LANES * sizeof(float))));
typedef int32_t Mask __attribute__((vector_size(sizeof(Vec))));

INLINE Vec vec_choose(Mask mask, Vec yes, Vec no) {
    return (Vec)(((Mask)yes & mask) | ((Mask)no & ~mask));
}

INLINE Vec vec_fma(Vec a, Vec b, Vec c) { return a * b + c; }
// As on x86, a NaN on either side gives b.
INLINE Vec vec_max(Vec a, Vec b) { return vec_choose(a > b, a, b); }
INLINE Vec vec_min(Vec a, Vec b) { return vec_choose(a < b, a, b); }
