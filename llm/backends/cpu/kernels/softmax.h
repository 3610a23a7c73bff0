// The softmax of attention, taken over one span of keys at a time.
#pragma once

#include <float.h>

#include "exp2.h"
#include "tile.h"

enum { SPAN_PAGES = 8, SPAN = SPAN_PAGES * PAGE_TOKENS };
// Rows of scores that lay a power of two apart would compete for the same sets of the L1 cache.
enum { SCORES_STRIDE = SPAN + PANEL / 2 };

// Scores are logarithms to base 2, and a key's weight is 2^(score - largest).
typedef struct {
    Vec weights;  // Their sum is that of these lanes.
    float largest;
} Softmax;

// Masks one query's scores outside of `first` to `end`, and returns the largest.
INLINE float find_largest(int first, int end, int keys, float *scores) {
    for (int key = max_int(0, end); key < keys; key++) scores[key] = -INFINITY;
    for (int key = 0; key < min_int(keys, first); key++) scores[key] = -INFINITY;
    Vec low = vec_splat(-FLT_MAX), high = low;
    for (int key = 0; key < keys; key += PANEL) {
        low = vec_max(low, vec_load(scores + key));
        high = vec_max(high, vec_load(scores + key + LANES));
    }
    return vec_largest(vec_max(low, high));
}

// `scales` are those of the values, if they have any.
INLINE Vec weigh_keys(float largest, int keys, const float *scores, const float *scales,
                      Operand *weights) {
    Vec total = vec_splat(0);
    for (int key = 0; key < keys; key += PANEL) {
        Vec low = vec_rough_exp2(vec_load(scores + key) - largest);
        Vec high = vec_rough_exp2(vec_load(scores + key + LANES) - largest);
        total += low + high;
        if (scales) low *= vec_load(scales + key), high *= vec_load(scales + key + LANES);
        vec_store_operand_pair(weights + operand_index(0, key, SPAN), low, high);
    }
    return total;
}

// Adds a span's partial to a query's totals, or starts them with it.
INLINE void merge_partial(Softmax *total, float *restrict sums, const Softmax *partial,
                          const float *restrict partial_sums, int dim, bool is_first) {
    if (is_first) {
        *total = *partial;
        for (int at = 0; at < dim; at += LANES) vec_store(sums + at, vec_load(partial_sums + at));
        return;
    }
    const Vec before = vec_splat(total->largest), own = vec_splat(partial->largest);
    const Vec largest = vec_max(before, own);
    const Vec kept = vec_rough_exp2(before - largest), added = vec_rough_exp2(own - largest);
    for (int at = 0; at < dim; at += LANES)
        vec_store(sums + at,
                  vec_fma(vec_load(partial_sums + at), added, vec_load(sums + at) * kept));
    total->weights = vec_fma(partial->weights, added, total->weights * kept);
    total->largest = largest[0];
}
