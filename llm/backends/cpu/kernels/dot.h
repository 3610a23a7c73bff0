// Adds to each lane the dot product of a quad of 8-bit weights and a quad of 8-bit operands.
//
// x86's instructions take unsigned weights, so those are DOT_OFFSET above their value. Where
// PAIRS_SATURATE, two neighbouring operands must not add up to more than 128 in magnitude.
#pragma once

#include "vector.h"

INLINE Ints broadcast_quad(const int8_t *from) {
    int32_t word;
    memcpy(&word, from, sizeof word);
    return word + (Ints){0};
}

// These are in assembly because GCC copies or reorders the sums until it runs out of registers.
#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)
#if defined(__AVX512VNNI__)
#define DOT_INSTRUCTION "vpdpbusd"
#else
#define DOT_INSTRUCTION "%{vex%} vpdpbusd"  // The same name without the prefix is AVX-512's.
#endif
enum { DOT_OFFSET = 128, PAIRS_SATURATE = false };

INLINE Ints add_dots(Ints sums, Ints weights, Ints operands) {
    __asm__(DOT_INSTRUCTION " %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(operands));
    return sums;
}
#elif defined(__AVX2__)
enum { DOT_OFFSET = 128, PAIRS_SATURATE = true };

INLINE Ints add_dots(Ints sums, Ints weights, Ints operands) {
    // In memory, since no register is left.
    static const _Alignas(Ints) int16_t ones[2 * LANES] = {[0 ... 2 * LANES - 1] = 1};
    Ints products;
    __asm__("vpmaddubsw %3, %2, %1; vpmaddwd %4, %1, %1; vpaddd %1, %0, %0"
            : "+v"(sums), "=&v"(products)
            : "v"(weights), "v"(operands), "m"(ones));
    return sums;
}
#elif defined(__ARM_FEATURE_DOTPROD)
enum { DOT_OFFSET = 0, PAIRS_SATURATE = false };

INLINE Ints add_dots(Ints sums, Ints weights, Ints operands) {
    return vdotq_s32(sums, (int8x16_t)weights, (int8x16_t)operands);
}
#else
enum { DOT_OFFSET = 0, PAIRS_SATURATE = false };

INLINE Ints add_dots(Ints sums, Ints weights, Ints operands) {
    typedef int16_t Shorts __attribute__((vector_size(sizeof(Ints))));
    // No byte is -128, so the sum of two products fits 16 bits.
    const Shorts w = (Shorts)weights, x = (Shorts)operands;
    const Ints pairs = (Ints)((w << 8 >> 8) * (x << 8 >> 8) + (w >> 8) * (x >> 8));
    return sums + (pairs >> 16) + (pairs << 16 >> 16);
}
#endif
