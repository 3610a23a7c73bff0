// Quantizes one group of operands, or of 8-bit weights.
//
// A group is first rotated. That leaves its dot products as they were, and spreads an outlier,
// which would otherwise take the whole range, over all its values.
#pragma once

#include "quantized.h"

enum { GROUP_VECS = MAX_GROUP / LANES, SEGMENT_VECS = SEGMENT / LANES };

// Multiplies by a Hadamard matrix.
INLINE void rotate_segment(Vec *from_and_to) {
    Vec segment[SEGMENT_VECS];
    UNROLLED for (int v = 0; v < SEGMENT_VECS; v++) segment[v] = from_and_to[v];
    UNROLLED for (int distance = 1; distance < LANES; distance *= 2) {
        const Vec signs = (Vec)((Bits)vec_splat(1) | (lane_numbers() / distance) << 31);
        UNROLLED for (int v = 0; v < SEGMENT_VECS; v++)
            segment[v] = vec_fma(segment[v], signs, vec_swap(segment[v], distance));
    }
    UNROLLED for (int distance = 1; distance < SEGMENT_VECS; distance *= 2)
        UNROLLED for (int v = 0; v < SEGMENT_VECS; v++)
            if (v & distance) {
                Vec first = segment[v - distance], second = segment[v];
                segment[v - distance] = first + second;
                segment[v] = first - second;
            }
    UNROLLED for (int v = 0; v < SEGMENT_VECS; v++) from_and_to[v] = segment[v];
}

// Rotates each segment, then mixes them by a reflection. Done twice, it multiplies by SEGMENT.
INLINE void rotate_group(Vec *group, int depth) {
    const int segments = depth / SEGMENT;
    for (int s = 0; s < segments; s++) rotate_segment(group + s * SEGMENT_VECS);
    for (Vec *first = group; first < group + SEGMENT_VECS; first++)
        if (segments == 2) {
            const Vec a = first[0] * (float)M_SQRT1_2, b = first[SEGMENT_VECS] * (float)M_SQRT1_2;
            first[0] = a + b, first[SEGMENT_VECS] = a - b;
        } else if (segments > 2) {
            Vec total = first[0];
            for (int s = 1; s < segments; s++) total += first[s * SEGMENT_VECS];
            for (int s = 0; s < segments; s++) first[s * SEGMENT_VECS] -= total * (2.0f / segments);
        }
}

INLINE Vec vec_magnitude(Vec v) { return (Vec)((Bits)v & 0x7fffffff); }

// Never zero, so that it can be divided by. `of_pairs` counts the sums of neighbours too.
INLINE float largest_magnitude(const Vec *group, int depth, bool of_pairs) {
    Vec largest[2] = {vec_splat(1e-30f), vec_splat(1e-30f)};
    for (const Vec *two = group; two < group + depth / LANES; two += 2)
        UNROLLED for (int v = 0; v < 2; v++) {
            Vec own = vec_magnitude(two[v]);
            if (of_pairs) own = vec_max(own, vec_magnitude(two[v] + vec_swap(two[v], 1)));
            largest[v] = vec_max(largest[v], own);
        }
    return vec_largest(vec_max(largest[0], largest[1]));
}

INLINE void quantize_group(Vec *values, int depth, QuantizedSegment *out, int row) {
    rotate_group(values, depth);
    const float largest = largest_magnitude(values, depth, PAIRS_SATURATE);
    Bits total = {0};  // Unsigned, since the codes of NaN would overflow it.
    for (int v = 0; v < depth / LANES; v++) {
        const Ints codes = __builtin_convertvector(vec_round(values[v] * (127 / largest)), Ints);
        const Bytes bytes = __builtin_convertvector(codes, Bytes);
        memcpy(out[v / SEGMENT_VECS].values[row] + v % SEGMENT_VECS * LANES, &bytes, sizeof bytes);
        total += (Bits)codes;
    }
    out->scales[row] = largest * (1.0f / 127);
    const float sum = vec_sum(__builtin_convertvector((Ints)total, Vec));
    out->biases[row] = DOT_OFFSET ? -DOT_OFFSET * sum : 0;
}

// Writes rotated weights, and their scale, as one output of a panel's group.
INLINE void store_weight_bytes(const Vec *values, int depth, uint8_t *group, int output) {
    // Not 127: the scale may be rounded down.
    const Bf16 scale = float_to_bf16(largest_magnitude(values, depth, false) / 126.9f);
    ((Bf16 *)group)[scale_index(output)] = scale;
    uint8_t *to = group + weight_index(output, 0, 8);
    for (int v = 0; v < depth / LANES; v++) {
        const Vec rounded = vec_round(values[v] * (1 / bf16_to_float(scale)));
        const Ints codes = __builtin_convertvector(rounded, Ints) + WEIGHT_OFFSET;
        const Bytes bytes = __builtin_convertvector(codes, Bytes);
        UNROLLED for (int at = 0; at < LANES; at += QUAD, to += PANEL * QUAD)
            memcpy(to, (const char *)&bytes + at, QUAD);
    }
}
