#pragma once

#include <immintrin.h>

#if defined(__AMX_TILE__)
#include "amx.h"
enum { LANES = 16, TILE_ROWS = 2 * AMX_ROWS };
#else
// 24 of the 32 registers hold sums.
enum { LANES = 16, TILE_ROWS = 12 };
#endif

typedef __m512 Vec;
typedef int32_t Ints __attribute__((vector_size(sizeof(Vec))));

INLINE Vec vec_fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Vec vec_max(Vec a, Vec b) { return _mm512_max_ps(a, b); }
INLINE Vec vec_min(Vec a, Vec b) { return _mm512_min_ps(a, b); }

INLINE Ints look_up_bytes(const uint8_t table[16], Ints indexes) {
    __m512i copies = _mm512_broadcast_i32x4(_mm_loadu_si128((const __m128i *)table));
    return (Ints)_mm512_shuffle_epi8(copies, (__m512i)indexes);
}
