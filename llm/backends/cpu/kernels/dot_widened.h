// Multiplies a quad of 8-bit weights in two parts, widening each to 16 bits, as the operands are.
// x86's own product of bytes would saturate.
#pragma once

typedef int16_t QuantizedValue;
typedef int16_t Shorts __attribute__((vector_size(sizeof(Ints))));

enum { QUAD_PARTS = 2, DOT_OFFSET = 0 };

INLINE Ints add_dots(Ints sums, Ints weights, Ints operands) {
#if defined(__AVX2__)
    // With intrinsics, GCC reorders the additions until it runs out of registers.
    Ints products;
    __asm__("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0"
            : "+v"(sums), "=&v"(products)
            : "v"(weights), "v"(operands));
    return sums;
#else
    // Products of bytes fit 16 bits.
    Ints products = (Ints)((Shorts)weights * (Shorts)operands);
    return sums + (products >> 16) + (products << 16 >> 16);
#endif
}

// The first part is the even bytes, and the second the odd ones.
INLINE int byte_in_quad(int element) { return element % 2 * 2 + element / 2; }

INLINE Ints quad_part(Ints quads, int part) {
    return (Ints)((part ? (Shorts)quads : (Shorts)quads << 8) >> 8);
}
