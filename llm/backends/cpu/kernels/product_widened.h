// Multiplies by a pair of bf16 weights in two parts, widening each to fp32. Operands stay fp32.
#pragma once

enum { PARTS = 2 };

typedef float Operand;

INLINE Operand to_operand(float x) { return x; }
INLINE float from_operand(Operand x) { return x; }
INLINE void vec_store_operands(Operand *to, Vec v) { vec_store(to, v); }
INLINE void vec_store_operand_pair(Operand *to, Vec low, Vec high) {
    vec_store(to, low);
    vec_store(to + LANES, high);
}
INLINE Vec vec_load_operands(const Operand *from) { return vec_load(from); }

INLINE Vec load_weights(const Bf16 *pairs, int part) {
    Bits bits = (Bits)vec_load(pairs);
    return (Vec)(part ? bits & 0xffff0000 : bits << 16);
}

INLINE Vec broadcast_operands(const Operand *pair, int part) { return vec_splat(pair[part]); }
INLINE Vec add_products(Vec sums, Vec weights, Vec operands) {
    return vec_fma(weights, operands, sums);
}
