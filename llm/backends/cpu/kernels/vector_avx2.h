#pragma once

#include <immintrin.h>

// 12 of the 16 registers hold sums.
enum { LANES = 8, TILE_ROWS = 6 };

typedef __m256 Vec;
typedef int32_t Ints __attribute__((vector_size(sizeof(Vec))));

INLINE Vec vec_fma(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Vec vec_max(Vec a, Vec b) { return _mm256_max_ps(a, b); }
INLINE Vec vec_min(Vec a, Vec b) { return _mm256_min_ps(a, b); }

INLINE Ints look_up_bytes(const uint8_t table[16], Ints indexes) {
    __m256i copies = _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i *)table));
    return (Ints)_mm256_shuffle_epi8(copies, (__m256i)indexes);
}
