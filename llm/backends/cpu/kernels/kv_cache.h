// One layer's keys and values in the cache, and how a head is prepared for attention.
//
// In a page they lie as [KV head][keys, then values], each stored as the weights of a tile:
// Keys:   one output for each token, key_dim deep.
// Values: one output for each dimension (padded to whole panels), PAGE_TOKENS deep.
//
// With 8 bits, keys are quantized weights, as in quantized.h. Values are a float scale for each
// token, and then bytes in the places of the bf16 numbers. So no scale spans two tokens.
#pragma once

#include "activation.h"
#include "matrix.h"
#include "step.h"

STRUCT(KvCache,
    const int32_t *page_table;  // [slot][position / PAGE_TOKENS]
    int64_t offset;  // Of this layer in a page, in bytes.
    int32_t kv_heads, key_dim, value_dim, bits;
);

enum { VALUE_SCALES_BYTES = PAGE_TOKENS * sizeof(float) };

INLINE size_t keys_bytes(const KvCache *kv) {
    return PAGE_TOKENS / PANEL * panel_bytes(kv->key_dim, kv->bits);
}

// One KV head's keys and values for a page.
INLINE size_t head_bytes(const KvCache *kv) {
    const size_t values = PAGE_TOKENS * round_up(kv->value_dim, PANEL);
    return keys_bytes(kv) + (kv->bits == 8 ? VALUE_SCALES_BYTES + values : values * sizeof(Bf16));
}

INLINE const int32_t *pages_of(const Step *step, const KvCache *kv, int slot) {
    return kv->page_table + (size_t)slot * step->page_table_stride;
}

INLINE uint8_t *cached_keys(const Step *step, const KvCache *kv, int page, int kv_head) {
    return step->cache + page * step->page_bytes + kv->offset + kv_head * head_bytes(kv);
}

// Queries, keys or values, and what is done to each of their heads before attention.
STRUCT(Heads,
    Activation input;
    const float *norm;  // Weights for a head's last `norm_width` dimensions, or NULL.
    int32_t norm_width;
    float norm_epsilon;
    Activation rotation;  // Has no columns without RoPE.
    int32_t rope_distance;
);

INLINE void prepare_head(const Heads *heads, int token, int head, int dim, float *restrict out) {
    read_columns(&heads->input, token, head * dim, dim, out);
    if (heads->norm) {
        const int width = heads->norm_width, first = dim - width;
        const float squares = sum_of_squares(&heads->input, token, head * dim + first, width);
        const float factor = 1 / sqrtf(squares / width + heads->norm_epsilon);
        for (int at = 0; at < width; at++)
            out[first + at] = out[first + at] * factor * heads->norm[at];
    }
    const int pairs = heads->rotation.width / 2;
    for (int at = 0, left = pairs; left > 0; at += LANES, left -= LANES) {
        const float *rotation = float_row(&heads->rotation, token) + at;
        const Vec cosines = vec_load_some(rotation, left, 0);
        const Vec sines = vec_load_some(rotation + pairs, left, 0);
        float *first = out + at, *second = first + heads->rope_distance;
        const Vec x = vec_load_some(first, left, 0), y = vec_load_some(second, left, 0);
        vec_store_some(first, x * cosines - y * sines, left);
        vec_store_some(second, y * cosines + x * sines, left);
    }
}
