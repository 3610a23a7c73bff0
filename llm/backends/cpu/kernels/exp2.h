// Powers of two, for x <= 127. Each is exactly 1 at 0, and exactly 0 far enough below it.
#pragma once

#include "vector.h"

#define LOG2_E 1.44269504f

// x is a whole number plus a fraction from -1/2 to 1/2.
#if defined(__AVX512F__)
INLINE Vec fraction_of(Vec x) { return _mm512_reduce_ps(x, _MM_FROUND_NO_EXC); }
INLINE Vec times_whole_power(Vec value, Vec x) {
    return _mm512_scalef_ps(value, x - fraction_of(x));
}
#else
// Adding this leaves round(x) + 127, a float's exponent field, in the lowest bits.
#define SHIFTER (0x1.8p23f + 127)
INLINE Vec clamped(Vec x) { return vec_max(vec_splat(-127), x); }
INLINE Vec fraction_of(Vec x) { return clamped(x) - (clamped(x) + SHIFTER - SHIFTER); }
INLINE Vec times_whole_power(Vec value, Vec x) {
    return value * (Vec)((Bits)(clamped(x) + SHIFTER) << 23);
}
#endif

// Within 2e-7.
INLINE Vec vec_exp2(Vec x) {
    const Vec fraction = fraction_of(x);
    Vec power = vec_fma(vec_splat(1.32647272e-3f), fraction, vec_splat(9.67151265e-3f));
    power = vec_fma(power, fraction, vec_splat(5.55073374e-2f));
    power = vec_fma(power, fraction, vec_splat(2.40222421e-1f));
    power = vec_fma(power, fraction, vec_splat(6.93146978e-1f));
    return times_whole_power(vec_fma(power, fraction, vec_splat(1)), x);
}

// Within 1.1e-4, far below the rounding of the keys and values that it is used with.
INLINE Vec vec_rough_exp2(Vec x) {
#if defined(__AVX512F__)
    // Scaling rounds its power down, so a fraction from 0 to 1 saves a subtraction.
    const Vec fraction = _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
    Vec power = vec_fma(vec_splat(7.70670e-2f), fraction, vec_splat(2.27645e-1f));
    power = vec_fma(power, fraction, vec_splat(6.95117e-1f));
    return _mm512_scalef_ps(vec_fma(power, fraction, vec_splat(1)), x);
#else
    const Vec fraction = fraction_of(x);
    Vec power = vec_fma(vec_splat(5.50089e-2f), fraction, vec_splat(2.42211e-1f));
    power = vec_fma(power, fraction, vec_splat(6.93283e-1f));
    return times_whole_power(vec_fma(power, fraction, vec_splat(1)), x);
#endif
}
