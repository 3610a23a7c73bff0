#pragma once

#include <immintrin.h>

// 12 of the 16 registers hold sums.
enum { LANES = 8, TILE_ROWS = 6 };

typedef __m256 Vec;

INLINE Vec vec_fma(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Vec vec_max(Vec a, Vec b) { return _mm256_max_ps(a, b); }
INLINE Vec vec_min(Vec a, Vec b) { return _mm256_min_ps(a, b); }
