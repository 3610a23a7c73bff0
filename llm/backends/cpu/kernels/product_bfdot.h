// Multiplies by a pair of bf16 weights in one of Arm's BFDOT instructions. Operands are bf16 too.
#pragma once

enum { PARTS = 1 };

typedef Bf16 Operand;

INLINE Operand to_operand(float x) { return float_to_bf16(x); }
INLINE float from_operand(Operand x) { return bf16_to_float(x); }
INLINE void vec_store_operands(Operand *to, Vec v) {
    vst1_u16(to, vreinterpret_u16_bf16(vcvt_bf16_f32(v)));
}

INLINE void vec_store_operand_pair(Operand *to, Vec low, Vec high) {
    vst1q_u16(to, vreinterpretq_u16_bf16(vcvtq_high_bf16_f32(vcvtq_low_bf16_f32(low), high)));
}

INLINE Vec vec_load_operands(const Operand *from) { return (Vec)vshll_n_u16(vld1_u16(from), 16); }

INLINE Vec load_weights(const Bf16 *pairs, int part) { return vec_load(pairs); }

INLINE Vec broadcast_operands(const Operand *pair, int part) {
    // With intrinsics, GCC loads the pair and then spends a vector instruction on repeating it.
    Vec pairs;
    __asm__("ld1r {%0.4s}, %1" : "=w"(pairs) : "Q"(*(const Operand(*)[2])pair));
    return pairs;
}

INLINE Vec add_products(Vec sums, Vec weights, Vec operands) {
    return vbfdotq_f32(sums, vreinterpretq_bf16_f32(weights), vreinterpretq_bf16_f32(operands));
}
