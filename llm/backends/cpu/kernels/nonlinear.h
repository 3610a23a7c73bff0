// The activation functions.
#pragma once

#include "exp2.h"

// In the order of `ActivationKind` in ops/activation.py.
enum { IDENTITY, SIGMOID, SILU, GELU_TANH, RELU2, GELU, TANH };

STRUCT(Nonlinearity, int32_t kind; float slope, limit, up_offset;);

// Returns x * sigmoid(of).
INLINE Vec times_sigmoid(Vec x, Vec of) {
    return x / (1 + vec_exp2(vec_min(vec_splat(126), of * -LOG2_E)));
}

INLINE Vec vec_tanh(Vec x) { return times_sigmoid(vec_splat(2), x * 2) - 1; }

// GELU is max(x, 0) less |x| times the normal distribution's tail beyond |x|. The polynomial is
// that tail's logarithm, which keeps the result within 6e-7.
INLINE Vec vec_gelu(Vec x) {
    const Vec size = (Vec)((Bits)x & 0x7fffffff);
    Vec log = vec_fma(vec_splat(-4.88117307e-4f), size, vec_splat(7.19880564e-3f));
    log = vec_fma(log, size, vec_splat(-5.21468025e-2f));
    log = vec_fma(log, size, vec_splat(-4.59595712e-1f));
    log = vec_fma(log, size, vec_splat(-1.15100058f));
    log = vec_fma(log, size, vec_splat(-1));
    return vec_fma(-size, vec_exp2(log), vec_max(vec_splat(0), x));
}

INLINE Vec activate(const Nonlinearity *function, Vec x) {
    switch (function->kind) {
    case SILU: return times_sigmoid(x, x * function->slope);
    // GELU's (1 + tanh(z)) / 2 is the sigmoid of 2z.
    case GELU_TANH: return times_sigmoid(x, x * (1.59576912f + 0.0713548163f * x * x));
    case SIGMOID: return times_sigmoid(vec_splat(1), x);
    case RELU2: return vec_max(vec_splat(0), x) * x;
    case GELU: return vec_gelu(x);
    case TANH: return vec_tanh(x);
    default: return x;
    }
}

// A NaN passes the clamps, since vec_min and vec_max then return their second argument.
INLINE Vec activate_gated(const Nonlinearity *function, Vec gates, Vec ups) {
    const Vec limit = vec_splat(function->limit);
    ups = vec_max(-limit, vec_min(limit, ups)) + function->up_offset;
    return activate(function, vec_min(limit, gates)) * ups;
}
