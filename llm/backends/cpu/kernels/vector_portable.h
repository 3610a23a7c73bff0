// The compiler's own vectors, for any little-endian processor.
#pragma once

enum { LANES = 4, TILE_ROWS = 4 };

typedef float Vec __attribute__((vector_size(LANES * sizeof(float))));
typedef int32_t Ints __attribute__((vector_size(sizeof(Vec))));

INLINE Vec vec_choose(Ints mask, Vec yes, Vec no) {
    return (Vec)(((Ints)yes & mask) | ((Ints)no & ~mask));
}

INLINE Vec vec_fma(Vec a, Vec b, Vec c) { return a * b + c; }
// As on x86, a NaN on either side gives b.
INLINE Vec vec_max(Vec a, Vec b) { return vec_choose(a > b, a, b); }
INLINE Vec vec_min(Vec a, Vec b) { return vec_choose(a < b, a, b); }

INLINE Ints look_up_bytes(const uint8_t table[16], Ints indexes) {
    typedef uint8_t Indexes __attribute__((vector_size(sizeof(Vec))));
    Indexes bytes = (Indexes)indexes;
    for (int at = 0; at < (int)sizeof bytes; at++) bytes[at] = table[bytes[at]];
    return (Ints)bytes;
}
