// Decodes a slice of a coded panel: its scales and offsets, and its codes.
#include "coded.h"

INLINE Vec read_number(const Field *field, const uint8_t *header, int start, int half,
                       const int kind) {
    const Bits words = load_words(header, (unsigned)start / 32, half);
    const Bits top = words << (32 - field->bits - (unsigned)start % 32);
    switch (kind) {
        case UNSIGNED:
            return __builtin_convertvector((Ints)(top >> (32 - field->bits)) - field->zero, Vec);
        case FLOAT32: return (Vec)top;
        case BFLOAT16: return (Vec)(top & 0xffff0000);
        case FLOAT16: return widen_halves(__builtin_convertvector(top >> 16, Halves));
        case E4M3: return widen_float(top & 0xff000000, 4);
        default: return (Vec)(top >> 1 & 0x7f800000) * (1.0f / (1 << field->zero));
    }
}

// Writes a number for each group. `kind` is the fine field's, and a constant in each copy.
INLINE void read_product_of(const Product *product, const uint8_t *header, int depth, int group,
                            Vec (*to)[2], const int kind) {
    // Copies, which stores cannot alias.
    const Field fine = product->fine, coarse = product->coarse;
    const float sign = product->sign;
    for (int at = 0, fine_at = fine.start, coarse_at = coarse.start; at < depth;) {
        Vec factors[2] = {vec_splat(sign), vec_splat(sign)};
        UNROLLED for (int half = 0; half < 2; half++)
            if (coarse.bits)
                factors[half] *= read_number(&coarse, header, coarse_at, half, coarse.kind);
        coarse_at += coarse.bits;
        for (const int end = min_int(at + coarse.span, depth); at < end; fine_at += fine.bits) {
            const Vec low = read_number(&fine, header, fine_at, 0, kind) * factors[0];
            const Vec high = read_number(&fine, header, fine_at, 1, kind) * factors[1];
            const int next = at + fine.span;
            do {
                (*to)[0] = low, (*to)[1] = high, to++;
            } while ((at += group) < next);
        }
    }
}

static void read_product(const Product *product, const uint8_t *header, int depth, int group,
                         Vec (*to)[2]) {
    const int kind = product->fine.kind;
    if (kind == UNSIGNED)
        read_product_of(product, header, depth, group, to, UNSIGNED);
    else if (kind == FLOAT16)
        read_product_of(product, header, depth, group, to, FLOAT16);
    else
        read_product_of(product, header, depth, group, to, kind);
}

void read_headers(CodedSlice *slice, int start, int end) {
    const Coding *coding = slice->coding;
    for (const int group = coding->group; start < min_int(end, slice->depth); start += SUPERBLOCK) {
        const uint8_t *header = slice->headers + headers_bytes(coding, start);
        const int depth = min_int(slice->depth - start, SUPERBLOCK);
        Vec(*scales)[2] = slice->scales + start / group;
        if (coding->scales.fine.bits)
            read_product(&coding->scales, header, depth, group, scales);
        else
            for (int at = 0; at * group < depth; at++) scales[at][0] = scales[at][1] = vec_splat(1);
        if (coding->offsets.fine.bits)
            read_product(&coding->offsets, header, depth, group, slice->offsets + start / group);
    }
}

INLINE void unpack_integers(CodedSlice *slice, Prefetch prefetch, const int bits,
                            const uint8_t *levels) {
    const int units = slice->depth / UNIT, step = ceil_div(prefetch.bytes, units * bits);
    const uint8_t *unit = slice->codes;
    for (Vec *to = slice->unpacked, *end = to + units * 2 * UNIT_QUADS; to < end;) {
        UNROLLED for (int word = 0; word < bits; word++, prefetch.from += step)
            prefetch_two_vectors(prefetch.from);
        UNROLLED for (int at = 0; at < 2 * UNIT_QUADS; at++)
            *to++ = (Vec)load_codes(unit, at / 2, at % 2, bits, levels);
        unit += bits * PAIR_BYTES;
    }
}

void unpack_slice(CodedSlice *slice, Prefetch prefetch) {
    const Coding *coding = slice->coding;
    if (coding->kind == TABLE) {
        uint8_t levels[16];
        memcpy(levels, coding->levels, sizeof levels);
        unpack_integers(slice, prefetch, 4, levels);
    } else {
#define UNPACK(bits) unpack_integers(slice, prefetch, bits, NULL)
        WITH_CONSTANT_BITS(coding->bits, UNPACK)
    }
    slice->codes = (const uint8_t *)slice->unpacked, slice->bits = 8;
}

static float read_code(const CodedSlice *slice, int output, int at) {
    const Coding *coding = slice->coding;
    if (!has_float_codes(coding)) {
        const uint8_t byte = slice->codes[(at / QUAD * PANEL + output) * QUAD + at % QUAD];
        return (WIDE_CODES_ARE_SIGNED ? (int8_t)byte : byte) + coding->base;
    }
    const int bits = coding->bits, first = at * PANEL + output / LANES * LANES;
    const Vec codes = load_small_floats(slice->codes + first * bits / 8, bits);
    return codes[output % LANES] * float_shortfall(bits);
}

void read_slice_output(const CodedSlice *slice, int output, float *to) {
    const int half = output / LANES, lane = output % LANES;
    for (int at = 0; at < slice->depth; at++) {
        const int group = at / slice->coding->group;
        to[at] = read_code(slice, output, at) * slice->scales[group][half][lane];
        if (slice->coding->offsets.fine.bits) to[at] += slice->offsets[group][half][lane];
    }
}
