// Multiplies rows of operands by a slice of integer codes.
//
// A group's integer dots are exact, and every way to multiply ends a group with `end_group`.
// So a row has the same bits alone and in a tile.
#include "coded.h"

INLINE CodeRange range_of(const Coding *coding) {
    const bool is_narrow = coding->kind != TABLE && coding->bits <= 4;
    return is_narrow ? NARROW_CODES : coding->largest_code < 128 ? PLAIN_CODES : WIDE_CODES;
}

// `part` numbers the group within its unit.
INLINE void start_group(Ints dots[2], const CodedOperands *operands, int part,
                        const CodeRange range) {
    dots[0] = dots[1] = start_dots(operands->biases[part], range);
}

INLINE void end_group(Vec sums[2], const Ints dots[2], const CodedOperands *operands, int part,
                      const Vec scales[2], const Vec *offsets, const CodeRange range) {
    UNROLLED for (int half = 0; half < 2; half++) {
        const Ints whole = end_dots(dots[half], operands->biases[part], range);
        sums[half] = add_group(sums[half], whole, scales[half], operands->scale);
        if (offsets)
            sums[half] = vec_fma(offsets[half], vec_splat(operands->totals[part]), sums[half]);
    }
}

// Memory is what one row waits for, so it decodes the slice as it arrives.
INLINE void multiply_row(CodedSlice *slice, const CodedOperands *operands, float *out,
                         Prefetch prefetch, const int bits, const uint8_t *levels,
                         const CodeRange range) {
    const int units = slice->depth / UNIT, prefetch_step = ceil_div(prefetch.bytes, units);
    const bool has_short_groups = slice->coding->group < UNIT;
    const bool has_offsets = slice->coding->offsets.fine.bits;
    const uint8_t *codes = slice->codes;
    Vec sums[2] = {0};
    for (int unit = 0, group = 0; unit < units; unit++, operands += CODED_ROWS) {
        if (unit * UNIT % SUPERBLOCK == 0) read_headers(slice, unit * UNIT, (unit + 1) * UNIT);
        prefetch_range(prefetch.from, prefetch_step);
        Ints dots[2];
        start_group(dots, operands, 0, range);
        UNROLLED for (int quad = 0; quad < UNIT_QUADS; quad++) {
            if (quad == UNIT_QUADS / 2 && has_short_groups) {
                const Vec *offsets = has_offsets ? slice->offsets[group] : NULL;
                end_group(sums, dots, operands, 0, slice->scales[group++], offsets, range);
                start_group(dots, operands, 1, range);
            }
            const Ints values = broadcast_quad(operands->values + quad * QUAD);
            UNROLLED for (int half = 0; half < 2; half++)
                dots[half] = add_code_dots(dots[half], load_codes(codes, quad, half, bits, levels),
                                           values, range);
        }
        const Vec *offsets = has_offsets ? slice->offsets[group] : NULL;
        end_group(sums, dots, operands, has_short_groups, slice->scales[group++], offsets, range);
        codes += bits * PAIR_BYTES, prefetch.from += prefetch_step;
    }
    vec_store(out, sums[0]);
    vec_store(out + LANES, sums[1]);
}

void multiply_coded_row(CodedSlice *slice, const CodedOperands *operands, float *sums,
                        Prefetch prefetch) {
    // A processor stops prefetching a stream that has a gap, so the headers are touched in order.
    for (const volatile uint8_t *at = slice->headers; at < slice->codes; at += CACHE_LINE) *at;
    const Coding *coding = slice->coding;
    if (coding->kind == TABLE) {
        uint8_t levels[16];
        memcpy(levels, coding->levels, sizeof levels);
        if (PAIRS_SATURATE && range_of(coding) == PLAIN_CODES)
            return multiply_row(slice, operands, sums, prefetch, 4, levels, PLAIN_CODES);
        return multiply_row(slice, operands, sums, prefetch, 4, levels, WIDE_CODES);
    }
#define MULTIPLY_ROW(bits)                                     \
    multiply_row(slice, operands, sums, prefetch, bits, NULL, \
                 bits <= 4 ? NARROW_CODES : bits < 8 ? PLAIN_CODES : WIDE_CODES)
    WITH_CONSTANT_BITS(coding->bits, MULTIPLY_ROW)
}

// Multiplies one quad of each row by both halves of a panel. `at` numbers the quad in `codes`.
INLINE void add_quad_to_rows(Ints dots[][2], const uint8_t *codes, int at, const int8_t *quad,
                             const int rows, const int bits, const CodeRange range) {
    // Wide codes take registers for their magnitudes too, so only one half fits at a time.
    const int halves = range == WIDE_CODES ? 1 : 2;
    UNROLLED for (int first = 0; first < 2; first += halves) {
        const Ints loaded[2] = {load_codes(codes, at, 0, bits, NULL),
                                load_codes(codes, at, 1, bits, NULL)};
        __asm__("" : "+r"(quad));  // Or the compiler would keep the first half's operands.
        UNROLLED for (int row = 0; row < rows; row++) {
            const Ints values = broadcast_quad(quad + row * sizeof(CodedOperands));
            UNROLLED for (int half = first; half < first + halves; half++)
                dots[row][half] = add_code_dots(dots[row][half], loaded[half], values, range);
        }
    }
}

// The last three arguments are constants in each copy, so that the dots stay in registers.
INLINE void multiply_tile_of(const CodedSlice *slice, const CodedOperands *operands, float *out,
                             Prefetch prefetch, const int rows, const int bits,
                             const CodeRange range) {
    const int group_depth = slice->coding->group, groups = slice->depth / group_depth;
    const int prefetch_step = ceil_div(prefetch.bytes, slice->depth / (2 * QUAD));
    const bool has_offsets = slice->coding->offsets.fine.bits;
    const uint8_t *codes = slice->codes;
    Vec sums[CODED_ROWS][2] = {0};
    for (int group = 0, part = 0; group < groups; group++) {
        Ints dots[CODED_ROWS][2];
        UNROLLED for (int row = 0; row < rows; row++)
            start_group(dots[row], operands + row, part, range);
        const int8_t *quad = operands->values + part * SHORT_GROUP, *end = quad + group_depth;
        ROLLED do {
            prefetch_two_vectors(prefetch.from);
            prefetch.from += prefetch_step;
            UNROLLED for (int at = 0; at < 2; at++, quad += QUAD)
                add_quad_to_rows(dots, codes, at, quad, rows, bits, range);
            codes += bits / 4 * PAIR_BYTES;
        } while (quad < end);
        if (has_offsets)
            UNROLLED for (int row = 0; row < rows; row++)
                end_group(sums[row], dots[row], operands + row, part, slice->scales[group],
                          slice->offsets[group], range);
        else
            UNROLLED for (int row = 0; row < rows; row++)
                end_group(sums[row], dots[row], operands + row, part, slice->scales[group], NULL,
                          range);
        part = group_depth < UNIT && !part;
        if (!part) operands += CODED_ROWS;
    }
    UNROLLED for (int at = 0; at < 2 * rows; at++)
        vec_store(out + at * LANES, sums[at / 2][at % 2]);
}

void multiply_coded_tile(const CodedSlice *slice, const CodedOperands *operands, int rows,
                         float *sums, Prefetch prefetch) {
    // Only instructions that saturate tell the ranges apart.
    const CodeRange range = PAIRS_SATURATE ? range_of(slice->coding) : PLAIN_CODES;
#define MULTIPLY_IN(...) multiply_tile_of(slice, operands, sums, prefetch, __VA_ARGS__)
#define MULTIPLY(count)                                           \
    slice->bits == 4        ? MULTIPLY_IN(count, 4, NARROW_CODES) \
    : range == NARROW_CODES ? MULTIPLY_IN(count, 8, NARROW_CODES) \
    : range == PLAIN_CODES  ? MULTIPLY_IN(count, 8, PLAIN_CODES)  \
                            : MULTIPLY_IN(count, 8, WIDE_CODES)
    WITH_CONSTANT_ROWS(rows, CODED_ROWS, MULTIPLY)
}
