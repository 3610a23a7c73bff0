// Normalizes and rotates a token's keys, and writes them and its values to the cache.
// A task is one token.
#include "kv_cache.h"
#include "quantize.h"

STRUCT(WriteCache,
    const Step *step;
    KvCache kv;
    Heads keys, values;  // Without an input, a value is the end of its prepared key.
);

static int count_tokens(const WriteCache *write) { return write->step->token_count; }

// Attention gives masked values a weight of zero, which would not cancel a NaN or an infinity.
INLINE float finite_or_zero(float value) { return fabsf(value) < 0x1p127f ? value : 0; }

INLINE void store_bf16(const KvCache *kv, uint8_t *page, int offset, const float *exact_key,
                       const float *exact_value, bool clears_next) {
    const unsigned key_dim = kv->key_dim, value_dim = kv->value_dim;
    Bf16 key[MAX_HEAD_DIM], value[MAX_HEAD_DIM];
    for (unsigned at = 0; at < key_dim; at++) key[at] = float_to_bf16(exact_key[at]);
    for (unsigned at = 0; at < value_dim; at++)
        value[at] = float_to_bf16(finite_or_zero(exact_value[at]));
    Bf16 *keys = (Bf16 *)page + panel_index(offset, 0, key_dim);
    for (unsigned at = 0; at < key_dim; at += 2) {
        memcpy(keys + at * PANEL, key + at, 2 * sizeof(Bf16));
        __asm__("");  // Keeps GCC from making this loop a scatter, which is slow on AMD.
    }
    Bf16 *values = (Bf16 *)(page + keys_bytes(kv)) + panel_index(0, offset, PAGE_TOKENS);
    for (unsigned first = 0; first < value_dim; first += PANEL, values += PANEL * PAGE_TOKENS) {
        const unsigned count = min_int(PANEL, value_dim - first);
        for (unsigned at = 0; at < count; at++) values[2 * at] = value[first + at];
        if (clears_next)
            for (unsigned at = 0; at < count; at++) values[2 * at + 1] = 0;
    }
}

INLINE void store_key_bytes(const KvCache *kv, uint8_t *page, int offset, const float *key) {
    uint8_t *panel = page + offset / PANEL * panel_bytes(kv->key_dim, 8);
    for (int first = 0; first < kv->key_dim; first += MAX_GROUP) {
        const int depth = group_depth(first, kv->key_dim, 8);
        Vec values[GROUP_VECS];
        for (int v = 0, at = first; v < depth / LANES; v++, at += LANES)
            values[v] = vec_load_some(key + at, kv->key_dim - at, 0);
        rotate_group(values, depth);
        store_weight_bytes(values, depth, panel + panel_bytes(first, 8), offset % PANEL);
    }
}

INLINE void store_value_bytes(const KvCache *kv, uint8_t *page, int offset, const float *exact) {
    const int dim = kv->value_dim;
    float value[MAX_HEAD_DIM];
    for (int at = 0; at < dim; at++) value[at] = finite_or_zero(exact[at]);
    Vec magnitudes = vec_splat(1e-30f);
    for (int at = 0; at < dim; at += LANES) {
        const Vec some = vec_load_some(value + at, dim - at, 0);
        magnitudes = vec_max(magnitudes, vec_max(some, -some));
    }
    const float largest = vec_largest(magnitudes);
    float *scales = (float *)(page + keys_bytes(kv));
    scales[offset] = largest / 127;
    int8_t *bytes = (int8_t *)(scales + PAGE_TOKENS);
    for (int at = 0; at < dim; at += LANES) {
        const Vec rounded = vec_round(vec_load_some(value + at, dim - at, 0) * (127 / largest));
        const Bytes codes = __builtin_convertvector(__builtin_convertvector(rounded, Ints), Bytes);
        int8_t *first = bytes + panel_index(at, offset, PAGE_TOKENS);
        UNROLLED for (int lane = 0; lane < LANES; lane++) first[2 * lane] = codes[lane];
    }
}

// A key lies in many cache lines. Asking for all at once overlaps the misses.
INLINE void prefetch_key(const KvCache *kv, const uint8_t *page, int offset) {
    const int bytes = panel_bytes(kv->key_dim, kv->bits), in_panel = offset % PANEL;
    const uint8_t *keys = page + offset / PANEL * bytes;
    const int first =
        kv->bits == 8 ? weight_index(in_panel, 0, 8) : in_panel * 2 * (int)sizeof(Bf16);
    for (int at = first; at < bytes; at += PAIR_BYTES) __builtin_prefetch(keys + at, 1, INTO_L2);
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
        uint8_t *in_page = cached_keys(write->step, kv, page, head);
        if (location.in_chunk == 0) prefetch_key(kv, in_page, offset);
        float key[MAX_HEAD_DIM], own_value[MAX_HEAD_DIM];
        prepare_head(&write->keys, token, head, key_dim, key);
        const float *value = own_value;
        if (write->values.input.data)
            prepare_head(&write->values, token, head, value_dim, own_value);
        else
            value = key + key_dim - value_dim;
        if (kv->bits == 8) {
            store_key_bytes(kv, in_page, offset, key);
            store_value_bytes(kv, in_page, offset, value);
        } else {
            store_bf16(kv, in_page, offset, key, value, clears_next);
        }
    }
}

KERNEL(write_cache, WriteCache, count_tokens, run_write_cache);

EXPORT size_t kv_bytes(const KvCache *kv) { return kv->kv_heads * head_bytes(kv); }
