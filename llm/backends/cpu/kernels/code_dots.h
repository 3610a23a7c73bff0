// Dot products with a file's codes, whose operands use the whole range of a byte.
//
// Where PAIRS_SATURATE, the cheapest exact instructions depend on how large the codes are.
#pragma once

#include "dot.h"
#include "tile.h"

// Up to 15, up to 127, or any byte.
typedef enum { NARROW_CODES, PLAIN_CODES, WIDE_CODES } CodeRange;

enum { WIDE_CODES_ARE_SIGNED = PAIRS_SATURATE || !DOT_OFFSET };

#if defined(__AVX2__) && !defined(__AVX512VNNI__) && !defined(__AVXVNNI__)
// The products of narrow codes add up in 16 bits, for as many as 32 inputs.
INLINE Ints start_dots(int32_t bias, const CodeRange range) {
    return (range == NARROW_CODES ? 0 : bias) + (Ints){0};
}

#if defined(__AVX512F__)
#define INTRINSIC(name, ...) (Ints) _mm512_##name(__VA_ARGS__)
typedef __m512i Native;

INLINE Ints with_signs_of(Ints codes, Ints operands) {
    const __mmask64 negative = _mm512_movepi8_mask((Native)codes);
    return INTRINSIC(mask_sub_epi8, (Native)operands, negative, (Native){0}, (Native)operands);
}
#else
#define INTRINSIC(name, ...) (Ints) _mm256_##name(__VA_ARGS__)
typedef __m256i Native;

INLINE Ints with_signs_of(Ints codes, Ints operands) {
    return INTRINSIC(sign_epi8, (Native)operands, (Native)codes);
}
#endif

INLINE Ints add_code_dots(Ints sums, Ints codes, Ints operands, const CodeRange range) {
    if (range == PLAIN_CODES) return add_dots(sums, codes, operands);
    if (range == WIDE_CODES)
        return add_dots(sums, INTRINSIC(abs_epi8, (Native)codes), with_signs_of(codes, operands));
    Ints products;
    __asm__("vpmaddubsw %3, %2, %1; vpaddw %1, %0, %0"
            : "+v"(sums), "=&v"(products)
            : "v"(codes), "v"(operands));
    return sums;
}

INLINE Ints end_dots(Ints sums, int32_t bias, const CodeRange range) {
    if (range != NARROW_CODES) return sums;
    return INTRINSIC(madd_epi16, (Native)sums, (Native)(0x10001 + (Ints){0})) + bias;
}
#else
INLINE Ints start_dots(int32_t bias, const CodeRange range) { return bias + (Ints){0}; }

INLINE Ints add_code_dots(Ints sums, Ints codes, Ints operands, const CodeRange range) {
    return add_dots(sums, codes, operands);
}

INLINE Ints end_dots(Ints sums, int32_t bias, const CodeRange range) { return sums; }
#endif
