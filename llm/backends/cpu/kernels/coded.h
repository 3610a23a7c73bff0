// Weights that keep the codes and scales of their file, and the operands that they meet.
//
// A panel is rows of PANEL words, one word for each output. Each slice of its depth is:
//   [superblock][header_words]: the scales and offsets, where the Coding's fields say
//   [unit][bits]:               the codes
// A unit's codes lie in one or two planes, so that 5 bits are 4 and then 1. Each byte of a plane's
// word belongs to one input of a quad, and holds the bits of as many quads as fit. Codes that
// are floats lie as [input][PANEL] instead.
#pragma once

#include "code_dots.h"
#include "matrix.h"
#include "small_floats.h"

enum { CODED_ROWS = VECTOR_ROWS, SHORT_GROUP = UNIT / 2, UNIT_QUADS = UNIT / QUAD };

// One unit of one row. A tile has [unit][CODED_ROWS] of them.
typedef struct {
    int8_t values[UNIT];
    float scale;
    // For each group. A group of a whole unit uses the first.
    int32_t biases[2];  // The sum of the values, times the Coding's base.
    float totals[2];  // The sum of the operands, which an offset multiplies.
} CodedOperands;

INLINE size_t coded_operands_index(unsigned row, int at, int depth) {
    return ((size_t)(row / CODED_ROWS) * (depth / UNIT) + at / UNIT) * CODED_ROWS +
           row % CODED_ROWS;
}

// One slice of one panel, with its scales and offsets as floats.
typedef struct {
    Vec scales[SLICE_DEPTH / SHORT_GROUP][2], offsets[SLICE_DEPTH / SHORT_GROUP][2];
    Vec unpacked[SLICE_DEPTH / QUAD * 2];
    const Coding *coding;
    const uint8_t *headers, *codes;
    int depth, bits;  // `bits` is the width of a code, so 8 once the slice is unpacked.
} CodedSlice;

INLINE void open_slice(CodedSlice *slice, const Coding *coding, const uint8_t *weights, int depth) {
    slice->coding = coding, slice->depth = depth, slice->bits = coding->bits;
    slice->headers = weights, slice->codes = weights + headers_bytes(coding, depth);
}

// Fills in the scales and offsets for a range of the depth, which starts with a superblock.
void read_headers(CodedSlice *slice, int start, int end);
// Points `codes` at a byte for each integer code.
void unpack_slice(CodedSlice *slice, Prefetch prefetch);
// One output's weights, from a slice whose integers are unpacked.
void read_slice_output(const CodedSlice *slice, int output, float *to);

// Each writes [row][PANEL] sums. The first takes a slice that has only been opened.
// The second takes bytes, or codes of 4 bits that have no table.
void multiply_coded_row(CodedSlice *slice, const CodedOperands *operands, float *sums,
                        Prefetch prefetch);
void multiply_coded_tile(const CodedSlice *slice, const CodedOperands *operands, int rows,
                         float *sums, Prefetch prefetch);
void multiply_float_tile(const CodedSlice *slice, const Operand *operands, int rows, float *sums,
                         Prefetch prefetch);

INLINE bool has_float_codes(const Coding *coding) { return coding->kind >= FLOAT32; }

INLINE Bits load_words(const uint8_t *words, int row, int half) {
    return (Bits)vec_load(words + row * PAIR_BYTES + half * sizeof(Vec));
}

// One quad's bits from a plane, moved up to bit `to` of their bytes.
INLINE Bits load_plane(const uint8_t *plane, int quad, int half, const int bits, const int to) {
    const Bits words = load_words(plane, quad * bits / 8, half);
    const int from = quad * bits % 8;
    const Bits moved = from > to ? words >> (from - to) : words << (to - from);
    return moved & (((1u << bits) - 1) << to) * 0x01010101u;
}

INLINE Ints load_codes(const uint8_t *unit, int quad, int half, const int bits,
                       const uint8_t *levels) {
    const int low = bits == 8 ? 8 : bits >= 4 ? 4 : 2;
    Bits codes = load_plane(unit, quad, half, low, 0);
    if (bits > low) codes |= load_plane(unit + low * PAIR_BYTES, quad, half, bits - low, low);
    return levels ? look_up_bytes(levels, (Ints)codes) : (Ints)codes;
}

// Calls `function` with a constant equal to the bits of integer codes that have no table.
#define WITH_CONSTANT_BITS(bits, function) \
    switch (bits) {                        \
        case 2: function(2); break;        \
        case 3: function(3); break;        \
        case 4: function(4); break;        \
        case 5: function(5); break;        \
        case 6: function(6); break;        \
        default: function(8);              \
    }
