// Widens float16 and E4M3 exactly. No step meets a subnormal float32, which is slow on Intel.
#pragma once

#include "vector.h"

typedef int16_t Halves __attribute__((vector_size(LANES * sizeof(int16_t))));

// For a number in the highest bits of each lane, whose other bits are zero.
INLINE Vec widen_float(Bits top, const int exponent_bits) {
    const int bias = (1 << (exponent_bits - 1)) - 1;
    const Vec normal = (Vec)(((top & 0x7fffffff) >> (8 - exponent_bits)) + ((127 - bias) << 23));
    const Vec subnormal = vec_fma(normal, vec_splat(2), vec_splat(-2.0f / (1 << bias)));
    return (Vec)((Bits)vec_min(normal, subnormal) | (top & 0x80000000));
}

INLINE Vec widen_halves(Halves halves) {
#if defined(__AVX512F__)
    return _mm512_cvtph_ps((__m256i)halves);
#elif defined(__AVX2__)
    return _mm256_cvtph_ps((__m128i)halves);
#elif defined(__ARM_FEATURE_DOTPROD)
    return vcvt_f32_f16((float16x4_t)halves);
#else
    return widen_float(__builtin_convertvector(halves, Bits) << 16, 5);
#endif
}

// E4M3's bits, put into a float16, stand for a number that is 256 times too small.
INLINE float float_shortfall(int bits) { return bits == 8 ? 256 : 1; }

// Loads LANES numbers of 16 or 8 bits, divided by their shortfall.
INLINE Vec load_small_floats(const uint8_t *from, const int bits) {
    Halves halves;
    if (bits == 16) {
        memcpy(&halves, from, sizeof halves);
        return widen_halves(halves);
    }
#if defined(__AVX512F__)
    halves = (Halves)_mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i *)from));
#elif defined(__AVX2__)
    halves = (Halves)_mm_cvtepi8_epi16(_mm_loadl_epi64((const __m128i *)from));
#else
    Bytes bytes;
    memcpy(&bytes, from, sizeof bytes);
    halves = __builtin_convertvector(bytes, Halves);
#endif
    return widen_halves(halves * 128 & ~0x4000);
}
