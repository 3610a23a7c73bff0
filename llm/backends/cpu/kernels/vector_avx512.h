#pragma once

#include <immintrin.h>

// 24 of the 32 registers hold sums.
enum { LANES = 16, TILE_ROWS = 12 };

typedef __m512 Vec;

INLINE Vec vec_fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Vec vec_max(Vec a, Vec b) { return _mm512_max_ps(a, b); }
INLINE Vec vec_min(Vec a, Vec b) { return _mm512_min_ps(a, b); }
