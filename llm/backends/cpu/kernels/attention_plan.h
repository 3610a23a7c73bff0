// Attention's arguments, and how its work is cut into tasks.
//
// A query is one token's one head. Keys are cut into spans at fixed positions. Each span gives a
// query a partial result, and the partials are merged in order. So one task may do all the spans,
// or each may have a task of its own and leave the merging to a second kernel, with the same bits.
#pragma once

#include <limits.h>

#include "kv_cache.h"
#include "nonlinear.h"
#include "softmax.h"

enum { TASK_QUERIES = (TILE_ROWS > 12 ? 4 : 8) * TILE_ROWS };
// With fewer tasks than this for each thread, the spans of short chunks get tasks of their own.
// Many threads need more, since the last of all of them ends the call.
enum { ENOUGH_TASKS = 4, ENOUGH_FOR_MANY_THREADS = 10 };

// See `AttentionSpec` in ops/attention.py. An option that is not in use is zero.
STRUCT(Attention,
    const Step *step;
    KvCache kv;
    Heads queries;
    Activation output;
    int32_t heads, window, window_is_chunked, sees_whole_images;
    float scale, soft_cap;
    const float *sinks;
    float scaling_strength;
    int32_t scaling_period, scaling_offset;
    uint8_t *partials;  // [split chunk][KV head][query][span], between the two kernels.
    int64_t partials_bytes;
);

INLINE int padded_value_dim(const Attention *attention) {
    return round_up(attention->kv.value_dim, PANEL);
}

// A partial is a Softmax, and then the weighted sums of the values.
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

// It never lies past the end of the token's chunk.
INLINE int last_visible(const Attention *attention, int token, int position) {
    const int32_t *in_images = attention->step->last_visible;
    return attention->sees_whole_images && in_images ? in_images[token] : position;
}

INLINE bool are_enough(const Step *step, int tasks) {
    const int threads = step->threads;
    return tasks >= threads * (threads > FEW_THREADS ? ENOUGH_FOR_MANY_THREADS : ENOUGH_TASKS);
}

// How one chunk's work is cut, for each KV head.
typedef struct {
    const Chunk *chunk;
    int first_token, queries, first_span, spans, tasks;
    int shares;  // How many threads' shares a long chunk is cut into, or 0.
    bool is_split;  // Then a task is one span, for up to TASK_QUERIES queries.
    size_t partials_offset;
} ChunkPlan;

INLINE size_t chunk_partials_bytes(const Attention *attention, const ChunkPlan *plan) {
    const size_t count = (size_t)attention->kv.kv_heads * plan->queries * plan->spans;
    return plan->is_split ? count * partial_bytes(attention) : 0;
}

// The chunk is split only if its partials take at most `room` bytes.
INLINE ChunkPlan plan_chunk(const Attention *attention, const Chunk *chunk, size_t room) {
    const int threads = attention->step->threads, kv_heads = attention->kv.kv_heads;
    ChunkPlan plan = {.chunk = chunk, .queries = chunk->length * group_size(attention)};
    plan.first_span = first_visible(attention, chunk->start) / SPAN;
    plan.spans = ceil_div(chunk->start + chunk->length, SPAN) - plan.first_span;
    plan.tasks = ceil_div(plan.queries, TASK_QUERIES);
    ChunkPlan split = plan;
    split.is_split = true;
    split.tasks *= plan.spans;
    bool gains = plan.tasks == 1;
    if (plan.tasks > 1 && threads > FEW_THREADS) {
        const int tiles = ceil_div(plan.queries, TILE_ROWS);
        plan.shares = min_int(ceil_div(threads, kv_heads), tiles / 2);
        plan.tasks = round_up(plan.tasks, 2 * plan.shares);
        // A short chunk on a long context has too few tiles to share evenly, but enough spans.
        gains = !are_enough(attention->step, tiles * kv_heads) &&
                are_enough(attention->step, 2 * split.tasks * kv_heads);
    }
    const bool fits = chunk_partials_bytes(attention, &split) <= room;
    return gains && plan.spans > 1 && fits ? split : plan;
}

// Later queries see more keys. So the tiles are dealt to the shares from the last on, forwards
// and backwards alternately. Each share then has the same work, and ends in its smallest task.
INLINE int first_query_in_shares(const ChunkPlan *plan, int task, int *end) {
    const int rounds = plan->tasks / plan->shares, share = task / rounds, round = task % rounds;
    const int dealt = round * plan->shares + (round % 2 ? plan->shares - 1 - share : share);
    const int part = plan->tasks - 1 - dealt, tiles = ceil_div(plan->queries, TILE_ROWS);
    const int each = tiles / plan->tasks, longer = tiles % plan->tasks;
    *end = ((part + 1) * each + min_int(part + 1, longer)) * TILE_ROWS;
    return (part * each + min_int(part, longer)) * TILE_ROWS;
}

static inline bool has_few_tasks(const Attention *attention) {
    const Step *step = attention->step;
    if (are_enough(step, step->chunk_count * attention->kv.kv_heads)) return false;
    int tasks = 0;
    for (int c = 0; c < step->chunk_count; c++)
        tasks += plan_chunk(attention, step->chunks + c, 0).tasks * attention->kv.kv_heads;
    return step->threads > 1 && !are_enough(step, tasks);
}

// Returns how many tasks a kernel has for a chunk.
typedef int CountTasks(const Attention *attention, const ChunkPlan *plan);

// Finds the chunk of a task, and takes the tasks of all earlier chunks off `index`.
INLINE ChunkPlan locate_chunk(const Attention *attention, int *index, CountTasks count) {
    const Step *step = attention->step;
    const size_t room = has_few_tasks(attention) ? attention->partials_bytes : 0;
    int skipped = 0;
    if (!room && step->single_count) {
        // These chunks all have the same tasks, so a task need not search many streams.
        const ChunkPlan single = plan_chunk(attention, step->chunks, 0);
        const int each = count(attention, &single);
        skipped = each ? min_int(*index / each, step->single_count) : step->single_count;
        *index -= skipped * each;
    }
    size_t offset = 0;
    for (int c = skipped, token = skipped; c < step->chunk_count; c++) {
        ChunkPlan plan = plan_chunk(attention, step->chunks + c, room - offset);
        plan.first_token = token, plan.partials_offset = offset;
        if (*index < count(attention, &plan)) return plan;
        *index -= count(attention, &plan);
        token += plan.chunk->length, offset += chunk_partials_bytes(attention, &plan);
    }
    return (ChunkPlan){0};
}

INLINE int count_all_tasks(const Attention *attention, CountTasks count) {
    int past_all = INT_MAX;
    locate_chunk(attention, &past_all, count);
    return INT_MAX - past_all;
}

INLINE Softmax *partial_at(const Attention *attention, const ChunkPlan *plan, int kv_head,
                           int query, int span) {
    const size_t first = ((size_t)kv_head * plan->queries + query) * plan->spans;
    const size_t offset = (first + span - plan->first_span) * partial_bytes(attention);
    return (Softmax *)(attention->partials + plan->partials_offset + offset);
}

// Which queries a task has, and which pages they read.
typedef struct {
    ChunkPlan plan;
    int first_query, count;
    const int32_t *pages;
    int kv_head, first_page, end_page;
} Task;

INLINE int count_chunk_tasks(const Attention *attention, const ChunkPlan *plan) {
    return plan->tasks * attention->kv.kv_heads;
}

INLINE int count_merge_tasks(const Attention *attention, const ChunkPlan *plan) {
    return plan->is_split ? plan->queries * attention->kv.kv_heads : 0;
}

static inline int count_attention_tasks(const Attention *attention) {
    return count_all_tasks(attention, count_chunk_tasks);
}

static inline Task locate_task(const Attention *attention, int index) {
    const ChunkPlan plan = locate_chunk(attention, &index, count_chunk_tasks);
    const int group = group_size(attention), start = plan.chunk->start, part = index % plan.tasks;
    const int blocks = ceil_div(plan.queries, TASK_QUERIES);
    int first_query = part % blocks * TASK_QUERIES, end = first_query + TASK_QUERIES;
    if (plan.shares) first_query = first_query_in_shares(&plan, part, &end);
    const int count = min_int(end, plan.queries) - first_query;
    const int last = (first_query + count - 1) / group;
    Task own = {
        .plan = plan,
        .first_query = first_query,
        .count = count,
        .pages = pages_of(attention->step, &attention->kv, plan.chunk->slot),
        .kv_head = index / plan.tasks,
        .first_page = first_visible(attention, start + first_query / group) / PAGE_TOKENS,
        .end_page = last_visible(attention, plan.first_token + last, start + last) / PAGE_TOKENS + 1,
    };
    if (plan.is_split) {
        const int span = plan.first_span + part / blocks;
        own.first_page = max_int(own.first_page, span * SPAN_PAGES);
        own.end_page = min_int(own.end_page, (span + 1) * SPAN_PAGES);
    }
    return own;
}
