// The thin layer that the kernels are written over. The compiler's flags choose the build.
//
// A build gives LANES, TILE_ROWS, Vec, vec_fma, vec_max and vec_min. Every operation works
// lane by lane in a fixed order, and the compiler may not fuse or reorder any (setup.py).
#pragma once

#include <math.h>
#include <stdbool.h>
#include <string.h>

#include "abi.h"

#define INLINE static inline __attribute__((always_inline))

#if defined(__AVX512F__)
#include "vector_avx512.h"
#elif defined(__AVX2__)
#include "vector_avx2.h"
#else
#include "vector_portable.h"
#endif

typedef uint32_t Bits __attribute__((vector_size(sizeof(Vec))));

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

// The first `count` values, which may be fewer than LANES, then `filler`.
INLINE Vec vec_load_some(const float *from, int count, float filler) {
    if (count >= LANES) return vec_load(from);
    Vec v = vec_splat(filler);
    memcpy(&v, from, count * sizeof(float));
    return v;
}

INLINE void vec_store_some(float *to, Vec v, int count) {
    if (count >= LANES)
        vec_store(to, v);
    else
        memcpy(to, &v, count * sizeof(float));
}

// Lanes whose mask is clear become zero.
INLINE Vec vec_keep(Vec v, Bits mask) { return (Vec)((Bits)v & mask); }

// Swaps each lane with the one `distance` away, a power of two.
INLINE Vec vec_swap(Vec v, int distance) {
    Vec swapped;
#pragma GCC unroll 16
    for (int lane = 0; lane < LANES; lane++) swapped[lane] = v[lane ^ distance];
    return swapped;
}

INLINE float vec_sum(Vec v) {
#pragma GCC unroll 4
    for (int distance = LANES / 2; distance; distance /= 2) v += vec_swap(v, distance);
    return v[0];
}

INLINE float vec_largest(Vec v) {
#pragma GCC unroll 4
    for (int distance = LANES / 2; distance; distance /= 2) v = vec_max(v, vec_swap(v, distance));
    return v[0];
}

INLINE float inverse_rms(const float *values, int count, float epsilon) {
    Vec squares = vec_splat(0);
    for (int at = 0; at < count; at += LANES) {
        Vec x = vec_load_some(values + at, count - at, 0);
        squares = vec_fma(x, x, squares);
    }
    return 1 / sqrtf(vec_sum(squares) / count + epsilon);
}

#define LOG2_E 1.44269504f

// 2^x for x <= 127, within 2e-7. Exactly 1 at 0, and exactly 0 from -127 down.
INLINE Vec vec_exp2(Vec x) {
    // Adding this leaves round(x) + 127, a float's exponent field, in the lowest bits.
    const Vec shifter = vec_splat(0x1.8p23f + 127);
    x = vec_max(vec_splat(-127), x);
    Vec shifted = x + shifter;
    Vec fraction = x - (shifted - shifter);
    Vec power = vec_fma(vec_splat(1.32647272e-3f), fraction, vec_splat(9.67151265e-3f));
    power = vec_fma(power, fraction, vec_splat(5.55073374e-2f));
    power = vec_fma(power, fraction, vec_splat(2.40222421e-1f));
    power = vec_fma(power, fraction, vec_splat(6.93146978e-1f));
    power = vec_fma(power, fraction, vec_splat(1));
    return power * (Vec)((Bits)shifted << 23);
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

#if defined(__AVX512BF16__)
#include "product_bf16.h"
#else
#include "product_widened.h"
#endif
