// A layer's cache is [block][KV head][keys, then values], each stored as the tile's weights.
//
// Keys:   one output for each token, head_dim deep.
// Values: one output for each dimension (padded to whole panels), BLOCK_TOKENS deep.
#pragma once

#include "step.h"

INLINE size_t keys_size(const Heads *heads) { return BLOCK_TOKENS * heads->head_dim; }

INLINE size_t head_size(const Heads *heads) {
    return keys_size(heads) + BLOCK_TOKENS * round_up(heads->head_dim, PANEL);
}

INLINE size_t block_size(const Heads *heads) { return heads->kv_heads * head_size(heads); }

INLINE Bf16 *cached_keys(const Op *op, int block, int kv_head) {
    return (Bf16 *)op->memory + block * block_size(op->heads) + kv_head * head_size(op->heads);
}

INLINE Bf16 *cached_values(const Op *op, int block, int kv_head) {
    return cached_keys(op, block, kv_head) + keys_size(op->heads);
}
