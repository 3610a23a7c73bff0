// Normalizes and rotates a token's keys, and writes them and its values to the cache.
// A task is one token.
#include "kv_cache.h"

STRUCT(WriteCache,
    const Step *step;
    KvCache kv;
    Heads keys, values;  // Without an input, a value is the end of its prepared key.
);

static int count_tokens(const WriteCache *write) { return write->step->token_count; }

// Attention gives masked values a weight of zero, which would not cancel a NaN or an infinity.
INLINE float finite_or_zero(float value) { return fabsf(value) < 0x1p127f ? value : 0; }

INLINE void store_in_panels(const KvCache *kv, Bf16 *page, int offset, const Bf16 *key,
                            const Bf16 *value, bool clears_next) {
    const unsigned key_dim = kv->key_dim, value_dim = kv->value_dim;
    Bf16 *keys = page + panel_index(offset, 0, key_dim);
    for (unsigned at = 0; at < key_dim; at += 2) {
        memcpy(keys + at * PANEL, key + at, 2 * sizeof(Bf16));
        __asm__("");  // Keeps GCC from making this loop a scatter, which is slow on AMD.
    }
    Bf16 *values = page + keys_size(kv) + panel_index(0, offset, PAGE_TOKENS);
    for (unsigned first = 0; first < value_dim; first += PANEL, values += PANEL * PAGE_TOKENS) {
        const unsigned count = min_int(PANEL, value_dim - first);
        for (unsigned at = 0; at < count; at++) values[2 * at] = value[first + at];
        if (clears_next)
            for (unsigned at = 0; at < count; at++) values[2 * at + 1] = 0;
    }
}

// A key's pairs each lie in a cache line of their own. Asking for all at once overlaps the misses.
INLINE void prefetch_key(const KvCache *kv, const Bf16 *page, int offset) {
    const Bf16 *keys = page + panel_index(offset, 0, kv->key_dim);
    for (int at = 0; at < kv->key_dim; at += 2) __builtin_prefetch(keys + at * PANEL, 1, INTO_L2);
}

static void run_write_cache(const WriteCache *write, int token, int thread) {
    const KvCache *kv = &write->kv;
    const int key_dim = kv->key_dim, value_dim = kv->value_dim;
    const TokenLocation location = locate_token(write->step, token);
    const int page =
        pages_of(write->step, kv, location.chunk->slot)[location.position / PAGE_TOKENS];
    const int offset = location.position % PAGE_TOKENS;
    // Attention reads values in pairs of tokens, and the page's last owner may have left a NaN
    // in the other half of the last pair.
    const bool clears_next = offset % 2 == 0 && location.in_chunk + 1 == location.chunk->length;
    for (int head = 0; head < kv->kv_heads; head++) {
        Bf16 *in_page = cached_keys(write->step, kv, page, head);
        if (location.in_chunk == 0) prefetch_key(kv, in_page, offset);
        float key[MAX_HEAD_DIM], own_value[MAX_HEAD_DIM];
        prepare_head(&write->keys, token, head, key_dim, key);
        const float *value = own_value;
        if (write->values.input.data)
            prepare_head(&write->values, token, head, value_dim, own_value);
        else
            value = key + key_dim - value_dim;
        Bf16 rounded_key[MAX_HEAD_DIM], rounded_value[MAX_HEAD_DIM];
        for (int at = 0; at < key_dim; at++) rounded_key[at] = float_to_bf16(key[at]);
        for (int at = 0; at < value_dim; at++)
            rounded_value[at] = float_to_bf16(finite_or_zero(value[at]));
        store_in_panels(kv, in_page, offset, rounded_key, rounded_value, clears_next);
    }
}

KERNEL(write_cache, WriteCache, count_tokens, run_write_cache);
