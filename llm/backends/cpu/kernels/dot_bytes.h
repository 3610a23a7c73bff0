// Multiplies a quad of 8-bit weights by a quad of 8-bit operands in one instruction.
#pragma once

typedef int8_t QuantizedValue;

#if defined(__x86_64__)
#if defined(__AVX512VNNI__)
#define DOT_INSTRUCTION "vpdpbusd"
#else
#define DOT_INSTRUCTION "%{vex%} vpdpbusd"  // The same name without the prefix is AVX-512's.
#endif
// This instruction's weights are unsigned.
enum { QUAD_PARTS = 1, DOT_OFFSET = 128 };

INLINE Ints add_dots(Ints sums, Ints weights, Ints operands) {
    // With the intrinsic, GCC copies each sum to another register and back.
    __asm__(DOT_INSTRUCTION " %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(operands));
    return sums;
}
#else
enum { QUAD_PARTS = 1, DOT_OFFSET = 0 };

INLINE Ints add_dots(Ints sums, Ints weights, Ints operands) {
    return vdotq_s32(sums, (int8x16_t)weights, (int8x16_t)operands);
}
#endif

INLINE int byte_in_quad(int element) { return element; }
INLINE Ints quad_part(Ints quads, int part) { return quads; }
