// A stand-in for the three AVX-512 BF16 instructions, after Intel's description of them, so that
// that build's code can be checked on a processor with plain AVX-512.
#include <immintrin.h>

#define __AVX512BF16__ 1
#define _mm512_dpbf16_ps emulated_dot_product
#define _mm512_cvtneps_pbh emulated_rounding
#define _mm512_cvtne2ps_pbh emulated_rounding_of_two

static inline __m512 emulated_dot_product(__m512 sums, __m512bh a, __m512bh b) {
    __v16su x = (__v16su)a, y = (__v16su)b;
    sums = _mm512_fmadd_ps((__m512)(x & 0xffff0000), (__m512)(y & 0xffff0000), sums);
    return _mm512_fmadd_ps((__m512)(x << 16), (__m512)(y << 16), sums);
}

static inline __m256bh emulated_rounding(__m512 values) {
    __v16su bits = (__v16su)values;
    return (__m256bh)_mm512_cvtepi32_epi16((__m512i)((bits + 0x7fff + (bits >> 16 & 1)) >> 16));
}

static inline __m512i emulated_rounding_of_two(__m512 high, __m512 low) {
    __m512i halves = _mm512_castsi256_si512((__m256i)emulated_rounding(low));
    return _mm512_inserti64x4(halves, (__m256i)emulated_rounding(high), 1);
}
