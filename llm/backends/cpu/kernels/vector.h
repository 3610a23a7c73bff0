// The thin layer that the kernels are written over. The compiler's flags choose the build.
//
// A build gives its sizes, its types, and the few operations that C has no operator for. Each
// works lane by lane in a fixed order, and the compiler may not fuse or reorder any (setup.py).
#pragma once

#include <math.h>
#include <stdbool.h>
#include <string.h>

#include "abi.h"

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 24")
#define ROLLED _Pragma("GCC unroll 1")

#if defined(__AVX512F__)
#include "vector_avx512.h"
#elif defined(__AVX2__)
#include "vector_avx2.h"
#elif defined(__ARM_FEATURE_DOTPROD)
#include "vector_neon.h"
#else
#include "vector_portable.h"
#endif

typedef uint32_t Bits __attribute__((vector_size(sizeof(Vec))));
typedef int8_t Bytes __attribute__((vector_size(LANES)));

INLINE int min_int(int a, int b) { return a < b ? a : b; }
INLINE int max_int(int a, int b) { return a > b ? a : b; }
INLINE int ceil_div(int a, int b) { return (a + b - 1) / b; }
INLINE int round_up(int a, int b) { return ceil_div(a, b) * b; }

INLINE Vec vec_splat(float x) { return x - (Vec){0}; }

INLINE Vec vec_load(const void *from) {
    Vec v;
    memcpy(&v, from, sizeof v);
    return v;
}

INLINE void vec_store(void *to, Vec v) { memcpy(to, &v, sizeof v); }

// Stores to an aligned address past the caches. The pool's next atomic operation publishes it.
INLINE void vec_stream(float *to, Vec v) {
#if defined(__AVX512F__)
    _mm512_stream_ps(to, v);
#elif defined(__AVX2__)
    _mm256_stream_ps(to, v);
#else
    vec_store(to, v);
#endif
}

// The first `count` values, which may be fewer than LANES, then `filler`.
INLINE Vec vec_load_some(const float *from, int count, float filler) {
    if (count >= LANES) return vec_load(from);
    Vec v = vec_splat(filler);
    if (count > 0) memcpy(&v, from, count * sizeof(float));
    return v;
}

INLINE void vec_store_some(float *to, Vec v, int count) {
    if (count >= LANES)
        vec_store(to, v);
    else if (count > 0)
        memcpy(to, &v, count * sizeof(float));
}

INLINE Vec vec_round(Vec v) { return v + 0x1.8p23f - 0x1.8p23f; }

INLINE Bits lane_numbers(void) {
    static const uint32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return (Bits)vec_load(numbers);
}

// Lanes whose mask is clear become zero.
INLINE Vec vec_keep(Vec v, Bits mask) { return (Vec)((Bits)v & mask); }

// Swaps each lane with the one `distance` away, a power of two.
INLINE Vec vec_swap(Vec v, int distance) {
    Vec swapped;
    UNROLLED for (int lane = 0; lane < LANES; lane++) swapped[lane] = v[lane ^ distance];
    return swapped;
}

INLINE float vec_sum(Vec v) {
    UNROLLED for (int distance = LANES / 2; distance; distance /= 2) v += vec_swap(v, distance);
    return v[0];
}

INLINE float vec_largest(Vec v) {
    UNROLLED for (int distance = LANES / 2; distance; distance /= 2)
        v = vec_max(v, vec_swap(v, distance));
    return v[0];
}

INLINE float bf16_to_float(Bf16 x) {
    uint32_t bits = (uint32_t)x << 16;
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

// Rounds to the nearest, ties to even.
INLINE Bf16 float_to_bf16(float x) {
    uint32_t bits;
    memcpy(&bits, &x, sizeof bits);
    return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// Turns 2 * LANES signed bytes into as many bf16 numbers, which hold them exactly.
INLINE Vec vec_widen_bytes(const void *from) {
    typedef int16_t Pairs __attribute__((vector_size(2 * LANES)));
    Pairs pairs;
    memcpy(&pairs, from, sizeof pairs);
    const Ints wide = __builtin_convertvector(pairs, Ints);
    const Vec even = __builtin_convertvector((Ints)((Bits)wide << 24) >> 24, Vec);
    return (Vec)((Bits)even >> 16 | (Bits) __builtin_convertvector(wide >> 8, Vec));
}

#if defined(__AVX512BF16__)
#include "product_bf16.h"
#elif defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC)
#include "product_bfdot.h"
#else
#include "product_widened.h"
#endif
