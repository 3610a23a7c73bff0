// Norms and rotates a token's queries and keys in place, then caches its keys and values.
// A task is one token, whose input row is its queries, keys and values, head after head.
#include <math.h>

#include "kv_cache.h"

static int count_tokens(const Op *op) { return *op->rows; }

static void normalize(float *restrict head, const float *restrict weights, int dim, float epsilon) {
    float factor = inverse_rms(head, dim, epsilon);
    for (int at = 0; at < dim; at++) head[at] = head[at] * factor * weights[at];
}

static void rotate(float *restrict head, const float *restrict rotation, int half) {
    for (int at = 0; at < half; at++) {
        float first = head[at], second = head[half + at];
        float cosine = rotation[at], sine = rotation[half + at];
        head[at] = first * cosine - second * sine;
        head[half + at] = second * cosine + first * sine;
    }
}

// Attention gives masked values a weight of zero, which would not cancel a stale NaN or
// infinity from the block's last owner.
INLINE float finite_or_zero(float value) { return fabsf(value) < 0x1p127f ? value : 0; }

static void run_rope_cache(const Op *op, int token, int thread) {
    const Heads *heads = op->heads;
    const int dim = heads->head_dim;
    Place place = locate_token(op->step, token);
    float *row = float_row(op->input, token, op->input_width);
    const float *rotation = heads->rope_table + (size_t)place.position * heads->rope_width;
    for (int head = 0; head < heads->heads + heads->kv_heads; head++) {
        if (op->norm)
            normalize(row + head * dim, op->norm + (head < heads->heads ? 0 : dim), dim, op->scale);
        rotate(row + head * dim, rotation, heads->rope_width / 2);
    }

    int block = block_table(op->step, place.row)[place.position / BLOCK_TOKENS];
    int offset = place.position % BLOCK_TOKENS;
    for (int head = 0; head < heads->kv_heads; head++) {
        const float *key = row + (heads->heads + head) * dim, *value = key + heads->kv_heads * dim;
        Bf16 rounded_key[MAX_HEAD_DIM], rounded_value[MAX_HEAD_DIM];
        for (int at = 0; at < dim; at++) {
            rounded_key[at] = float_to_bf16(key[at]);
            rounded_value[at] = float_to_bf16(finite_or_zero(value[at]));
        }
        Bf16 *keys = cached_keys(op, block, head), *values = cached_values(op, block, head);
        keys += panel_index(offset, 0, dim);
        values += panel_index(0, offset, BLOCK_TOKENS);
        // In one loop, or GCC turns the first store into a scatter, which is slow on AMD.
        for (unsigned at = 0; at < dim; at += 2) {
            memcpy(keys + at * PANEL, rounded_key + at, 2 * sizeof(Bf16));
            Bf16 *pair = values + at / PANEL * PANEL * BLOCK_TOKENS + at % PANEL * 2;
            pair[0] = rounded_value[at];
            pair[2] = rounded_value[at + 1];
        }
    }
}

EXPORT const Kernel rope_cache = {count_tokens, run_rope_cache};
