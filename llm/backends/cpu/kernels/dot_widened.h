// Multiplies a quad of 8-bit weights in two parts, widening each to 16 bits, as the operands are.
// x86's own product of bytes would saturate.
#pragma once

typedef int16_t Small;

enum { QUAD_PARTS = 2, WEIGHT_OFFSET = 0 };

INLINE Ints add_dots(Ints sums, Ints weights, Ints operands) {
    return sums + dot_short_pairs(weights, operands);
}

// The first part is the even bytes, and the second the odd ones.
INLINE int byte_in_quad(int element) { return element % 2 * 2 + element / 2; }

INLINE Ints quad_part(Ints quads, int part) {
    typedef int16_t Shorts __attribute__((vector_size(sizeof(Ints))));
    return (Ints)((part ? (Shorts)quads : (Shorts)quads << 8) >> 8);
}
