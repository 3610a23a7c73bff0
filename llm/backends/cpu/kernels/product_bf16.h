// Multiplies by a pair of bf16 weights in one AVX-512 BF16 instruction. Operands are bf16 too.
#pragma once

enum { PARTS = 1 };

typedef Bf16 Operand;

INLINE Operand to_operand(float x) { return float_to_bf16(x); }
INLINE float from_operand(Operand x) { return bf16_to_float(x); }
INLINE void vec_store_operands(Operand *to, Vec v) {
    _mm256_storeu_si256((__m256i *)to, (__m256i)_mm512_cvtneps_pbh(v));
}

INLINE void vec_store_operand_pair(Operand *to, Vec low, Vec high) {
    vec_store(to, (Vec)_mm512_cvtne2ps_pbh(high, low));
}

INLINE Vec vec_load_operands(const Operand *from) {
    return (Vec)_mm512_slli_epi32(_mm512_cvtepu16_epi32(_mm256_loadu_si256((__m256i *)from)), 16);
}

INLINE Vec load_weights(const Bf16 *pairs, int part) { return vec_load(pairs); }

INLINE Vec broadcast_operands(const Operand *pair, int part) {
    int32_t bits;
    memcpy(&bits, pair, sizeof bits);
    return (Vec)_mm512_set1_epi32(bits);
}

INLINE Vec add_products(Vec sums, Vec weights, Vec operands) {
    return _mm512_dpbf16_ps(sums, (__m512bh)weights, (__m512bh)operands);
}
