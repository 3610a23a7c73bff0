// What attention's two kernels share.
//
// A query is one token's one head. Keys are cut into spans at fixed positions. Each span gives a
// query a partial result, and the partials are merged in order. So one task may do all the spans,
// or each may have a task of its own and leave the merging to a second kernel, with the same bits.
#pragma once

#include "kv_cache.h"
#include "nonlinear.h"

enum { SPAN_PAGES = 8, SPAN = SPAN_PAGES * PAGE_TOKENS };
enum { TASK_QUERIES = (TILE_ROWS > 12 ? 4 : 8) * TILE_ROWS };
// With fewer tasks than this for each thread, the spans of short chunks get tasks of their own.
enum { ENOUGH_TASKS = 4 };

// See `AttentionSpec` in ops/attention.py. An option that is not in use is zero.
STRUCT(Attention,
    const Step *step;
    KvCache kv;
    Heads queries;
    Activation output;
    int32_t heads, window, window_is_chunked;
    float scale, soft_cap;
    const float *sinks;
    float scaling_strength;
    int32_t scaling_period, scaling_offset;
    uint8_t *partials;  // [split chunk][KV head][query][span], between the two kernels.
    int64_t partials_bytes;
);

// Scores are logarithms to base 2, and a key's weight is 2^(score - largest).
typedef struct {
    Vec weights;  // Their sum is that of these lanes.
    float largest;
} Softmax;

// A partial is a Softmax, and then the weighted sums of the values.
INLINE int padded_value_dim(const Attention *attention) {
    return round_up(attention->kv.value_dim, PANEL);
}

INLINE size_t partial_bytes(const Attention *attention) {
    return sizeof(Softmax) + padded_value_dim(attention) * sizeof(float);
}

INLINE int group_size(const Attention *attention) {
    return attention->heads / attention->kv.kv_heads;
}

INLINE int first_visible(const Attention *attention, int position) {
    const int window = attention->window;
    if (!window) return 0;
    return attention->window_is_chunked ? position / window * window
                                        : max_int(0, position + 1 - window);
}

// How one chunk's work is cut, for each KV head.
typedef struct {
    const Chunk *chunk;
    int first_token, queries, first_span, spans, tasks;
    bool is_split;
    size_t partials_offset;
} ChunkPlan;

INLINE ChunkPlan plan_chunk(const Attention *attention, const Chunk *chunk, bool may_split) {
    ChunkPlan plan = {.chunk = chunk, .queries = chunk->length * group_size(attention)};
    plan.first_span = first_visible(attention, chunk->start) / SPAN;
    plan.spans = ceil_div(chunk->start + chunk->length, SPAN) - plan.first_span;
    plan.is_split = may_split && plan.spans > 1 && plan.queries <= TASK_QUERIES;
    plan.tasks = plan.is_split ? plan.spans : ceil_div(plan.queries, TASK_QUERIES);
    return plan;
}

INLINE size_t chunk_partials_bytes(const Attention *attention, const ChunkPlan *plan) {
    const size_t count = (size_t)attention->kv.kv_heads * plan->queries * plan->spans;
    return plan->is_split ? count * partial_bytes(attention) : 0;
}

static inline bool should_split(const Attention *attention) {
    const Step *step = attention->step;
    int tasks = 0;
    size_t bytes = 0;
    for (int c = 0; c < step->chunk_count; c++) {
        const ChunkPlan plan = plan_chunk(attention, step->chunks + c, true);
        tasks += (plan.is_split ? 1 : plan.tasks) * attention->kv.kv_heads;
        bytes += chunk_partials_bytes(attention, &plan);
        if (tasks >= ENOUGH_TASKS * step->threads) return false;
    }
    return step->threads > 1 && bytes <= (size_t)attention->partials_bytes;
}

// Returns how many tasks a kernel has for a chunk.
typedef int CountTasks(const Attention *attention, const ChunkPlan *plan);

INLINE int count_all_tasks(const Attention *attention, CountTasks count) {
    const bool may_split = should_split(attention);
    int tasks = 0;
    for (int c = 0; c < attention->step->chunk_count; c++) {
        const ChunkPlan plan = plan_chunk(attention, attention->step->chunks + c, may_split);
        tasks += count(attention, &plan);
    }
    return tasks;
}

// Finds the chunk of a task, and makes `index` count from that chunk's first.
INLINE ChunkPlan locate_chunk(const Attention *attention, int *index, CountTasks count) {
    const bool may_split = should_split(attention);
    ChunkPlan plan = plan_chunk(attention, attention->step->chunks, may_split);
    while (*index >= count(attention, &plan)) {
        *index -= count(attention, &plan);
        const ChunkPlan before = plan;
        plan = plan_chunk(attention, before.chunk + 1, may_split);
        plan.first_token = before.first_token + before.chunk->length;
        plan.partials_offset = before.partials_offset + chunk_partials_bytes(attention, &before);
    }
    return plan;
}

INLINE Softmax *partial_at(const Attention *attention, const ChunkPlan *plan, int kv_head,
                           int query, int span) {
    const size_t first = ((size_t)kv_head * plan->queries + query) * plan->spans;
    const size_t offset = (first + span - plan->first_span) * partial_bytes(attention);
    return (Softmax *)(attention->partials + plan->partials_offset + offset);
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

INLINE void store_result(const Attention *attention, const ChunkPlan *plan, int kv_head, int query,
                         const Softmax *softmax, const float *sums) {
    const Activation output = attention->output;
    const int dim = attention->kv.value_dim, group = group_size(attention);
    const int token = plan->first_token + query / group, head = kv_head * group + query % group;
    float total = vec_sum(softmax->weights);
    if (attention->sinks) total += exp2f(attention->sinks[head] * LOG2_E - softmax->largest);
    const float factor = 1 / total;
    for (int at = 0; at < dim; at += LANES)
        store_columns(&output, token, head * dim + at, vec_load(sums + at) * factor, dim - at);
}
