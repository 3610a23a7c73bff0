// Paged causal attention, with the same arithmetic for prefill and decode.
//
// A query is one token's one head; those that share a KV head are the rows of the tile. Keys
// are read from the cache in spans at fixed positions, with a running softmax. A masked key
// adds an exact zero, so a query's result does not depend on which others share its task.
#include <float.h>

#include "kv_cache.h"
#include "nonlinear.h"

enum { SPAN_PAGES = 8, SPAN = SPAN_PAGES * PAGE_TOKENS, TASK_QUERIES = 8 * TILE_ROWS };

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
);

// Which queries a task has, and which pages they read.
typedef struct {
    const Chunk *chunk;
    int first_token, first_query, count;
    const int32_t *pages;
    int kv_head, first_page, end_page;
} Assignment;

typedef struct {
    const Attention *attention;
    Assignment own, next;
    const Bf16 *prefetched[SPAN_PAGES];
    int key_dim, padded_value_dim;
    // By query:
    int first_key[TASK_QUERIES], end_key[TASK_QUERIES];
    float largest[TASK_QUERIES];
    Vec weight_sums[TASK_QUERIES];
    Operand queries[TASK_QUERIES * MAX_HEAD_DIM] __attribute__((aligned(64)));
    float value_sums[TASK_QUERIES * MAX_HEAD_DIM] __attribute__((aligned(64)));
} Task;

static int group_size(const Attention *attention) {
    return attention->heads / attention->kv.kv_heads;
}

static int tasks_per_head(const Attention *attention, const Chunk *chunk) {
    return ceil_div(chunk->length * group_size(attention), TASK_QUERIES);
}

static int count_tasks(const Attention *attention) {
    int tasks = 0;
    for (int c = 0; c < attention->step->chunk_count; c++)
        tasks += tasks_per_head(attention, attention->step->chunks + c);
    return tasks * attention->kv.kv_heads;
}

static int first_visible(const Attention *attention, int position) {
    const int window = attention->window;
    if (!window) return 0;
    return attention->window_is_chunked ? position / window * window
                                        : max_int(0, position + 1 - window);
}

INLINE const Bf16 *page_at(const Task *task, const Assignment *assignment, int index) {
    const Attention *attention = task->attention;
    return cached_keys(attention->step, &attention->kv, assignment->pages[index],
                       assignment->kv_head);
}

// Lists the pages that will be read after those from `start` on: this task's, then the next one's.
// The first tile of queries prefetches them while it multiplies.
static void choose_prefetched(Task *task, int start) {
    const Assignment *own = &task->own, *next = &task->next;
    const int distance = min_int(SPAN_PAGES, own->end_page - own->first_page);
    for (int at = 0; at < SPAN_PAGES; at++) {
        const int page = start / PAGE_TOKENS + at + distance;
        const int in_next = min_int(next->first_page + page - own->end_page, next->end_page - 1);
        task->prefetched[at] =
            page < own->end_page ? page_at(task, own, page) : page_at(task, next, in_next);
    }
}

// Scores `rows` queries from `first` against `keys` keys from position `start`.
static void score_keys(const Task *task, int first, int rows, int start, int keys, float *scores) {
    Tile tile = {
        .operands = task->queries + operand_index(first, 0, task->key_dim),
        .depth = task->key_dim,
        .sums_stride = SPAN,
        .prefetch_bytes = first ? 0 : PAIR_BYTES,
    };
    for (int key = 0; key < keys; key += PANEL) {
        const int in_page = key % PAGE_TOKENS * task->key_dim;
        tile.panel = page_at(task, &task->own, (start + key) / PAGE_TOKENS) + in_page;
        tile.prefetch = task->prefetched[key / PAGE_TOKENS] + in_page;
        tile.sums = scores + key;
        multiply_tile(&tile, rows);
    }
}

// Scores are logarithms to base 2 here, and so is the cap.
INLINE void cap_scores(float cap, int keys, float *scores) {
    for (int key = 0; key < keys; key += LANES)
        vec_store(scores + key, vec_tanh(vec_load(scores + key) * (1 / cap)) * cap);
}

// Masks one query's scores, and rescales its sums for its new largest score.
INLINE void find_largest(Task *task, int query, int start, int keys, float *scores) {
    for (int key = max_int(0, task->end_key[query] - start); key < keys; key++)
        scores[key] = -INFINITY;
    for (int key = 0; key < min_int(keys, task->first_key[query] - start); key++)
        scores[key] = -INFINITY;
    const Vec before = vec_splat(task->largest[query]);
    Vec low = before, high = before;
    for (int key = 0; key < keys; key += PANEL) {
        low = vec_max(low, vec_load(scores + key));
        high = vec_max(high, vec_load(scores + key + LANES));
    }
    task->largest[query] = vec_largest(vec_max(low, high));
    if (start <= task->first_key[query]) return;  // It has no sums yet.
    const Vec factor = vec_rough_exp2(before - task->largest[query]);
    float *sums = task->value_sums + query * task->padded_value_dim;
    for (int at = 0, end = task->padded_value_dim; at < end; at += LANES)
        vec_store(sums + at, vec_load(sums + at) * factor);
    task->weight_sums[query] *= factor;
}

INLINE void weigh_keys(Task *task, int query, int keys, const float *scores, Operand *weights) {
    const float largest = task->largest[query];
    Vec total = task->weight_sums[query];
    for (int key = 0; key < keys; key += PANEL) {
        Vec low = vec_rough_exp2(vec_load(scores + key) - largest);
        Vec high = vec_rough_exp2(vec_load(scores + key + LANES) - largest);
        vec_store_operand_pair(weights + operand_index(0, key, SPAN), low, high);
        total += low + high;
    }
    task->weight_sums[query] = total;
}

static void add_values(Task *task, int first, int rows, int start, int keys,
                       const Operand *weights) {
    const Bf16 *pages[SPAN_PAGES];
    for (int at = 0; at * PAGE_TOKENS < keys; at++)
        pages[at] = page_at(task, &task->own, start / PAGE_TOKENS + at);
    Tile tile = {
        .operands = weights,
        .depth = round_up(keys, 2),
        .pages = pages,
        .prefetch_pages = task->prefetched,
        .prefetch_bytes = first ? 0 : PAIR_BYTES,
        .sums_stride = task->padded_value_dim,
        .add_to_sums = start > task->first_key[first],
    };
    for (int at = 0; at < task->padded_value_dim; at += PANEL) {
        tile.page_offset = keys_size(&task->attention->kv) + at * PAGE_TOKENS;
        tile.sums = task->value_sums + first * task->padded_value_dim + at;
        multiply_tile(&tile, rows);
    }
}

static void attend(Task *task) {
    float scores[TILE_ROWS * SPAN] __attribute__((aligned(64)));
    Operand weights[TILE_ROWS * SPAN] __attribute__((aligned(64)));
    const float cap = task->attention->soft_cap * LOG2_E;
    const int count = task->own.count, end = task->end_key[count - 1];
    for (int span = task->first_key[0] / SPAN * SPAN; span < end; span += SPAN) {
        choose_prefetched(task, max_int(span, task->own.first_page * PAGE_TOKENS));
        for (int first = 0; first < count; first += TILE_ROWS) {
            const int rows = min_int(TILE_ROWS, count - first);
            // The pages behind a window may already belong to another sequence.
            const int start = max_int(span, task->first_key[first] / PAGE_TOKENS * PAGE_TOKENS);
            const int keys = min_int(span + SPAN, task->end_key[first + rows - 1]) - start;
            if (keys <= 0) continue;
            score_keys(task, first, rows, start, keys, scores);
            // Separate loops, so that one row's work need not wait for its own largest score.
            const int scored = round_up(keys, PANEL);
            for (int row = 0; cap && row < rows; row++)
                cap_scores(cap, scored, scores + row * SPAN);
            for (int row = 0; row < rows; row++)
                find_largest(task, first + row, start, scored, scores + row * SPAN);
            for (int row = 0; row < rows; row++)
                weigh_keys(task, first + row, scored, scores + row * SPAN, weights + row * STRIP);
            add_values(task, first, rows, start, keys, weights);
        }
    }
}

static Assignment locate_task(const Attention *attention, int index) {
    const Chunk *chunk = attention->step->chunks;
    int first_token = 0;
    for (int tasks; index >= (tasks = tasks_per_head(attention, chunk) * attention->kv.kv_heads);) {
        index -= tasks;
        first_token += chunk++->length;
    }
    const int group = group_size(attention), per_head = tasks_per_head(attention, chunk);
    const int first_query = index % per_head * TASK_QUERIES;
    const int count = min_int(TASK_QUERIES, chunk->length * group - first_query);
    return (Assignment){
        .chunk = chunk,
        .first_token = first_token,
        .first_query = first_query,
        .count = count,
        .pages = pages_of(attention->step, &attention->kv, chunk->slot),
        .kv_head = index / per_head,
        .first_page = first_visible(attention, chunk->start + first_query / group) / PAGE_TOKENS,
        .end_page = (chunk->start + (first_query + count - 1) / group) / PAGE_TOKENS + 1,
    };
}

static void load_query(Task *task, int query, int token, int head, int position) {
    const Attention *attention = task->attention;
    const int dim = task->key_dim;
    task->first_key[query] = first_visible(attention, position);
    task->end_key[query] = position + 1;
    task->largest[query] = -FLT_MAX;
    task->weight_sums[query] = vec_splat(0);
    float values[MAX_HEAD_DIM], scale = attention->scale * LOG2_E;
    if (attention->scaling_period) {
        const int periods = (position + attention->scaling_offset) / attention->scaling_period;
        scale *= 1 + attention->scaling_strength * log1pf(periods);
    }
    prepare_head(&attention->queries, token, head, dim, values);
    for (int at = 0; at < dim; at += LANES)
        store_operands(task->queries, dim, query, at,
                       vec_load_some(values + at, dim - at, 0) * scale, LANES);
}

static void store_result(const Task *task, int query, int token, int head) {
    const Attention *attention = task->attention;
    const Activation output = attention->output;
    const int dim = attention->kv.value_dim;
    float total = vec_sum(task->weight_sums[query]);
    if (attention->sinks) total += exp2f(attention->sinks[head] * LOG2_E - task->largest[query]);
    const float factor = 1 / total, *sums = task->value_sums + query * task->padded_value_dim;
    for (int at = 0; at < dim; at += LANES)
        store_columns(&output, token, head * dim + at, vec_load(sums + at) * factor, dim - at);
}

static void run_attention(const Attention *attention, int index, int thread) {
    const Assignment own = locate_task(attention, index);
    const int group = group_size(attention);
    Task task;  // Too large to clear.
    task.attention = attention;
    task.own = own;
    task.next = locate_task(attention, min_int(index + 1, count_tasks(attention) - 1));
    task.key_dim = attention->kv.key_dim;
    task.padded_value_dim = round_up(attention->kv.value_dim, PANEL);

    int tokens[TASK_QUERIES], heads[TASK_QUERIES];
    for (int query = 0; query < own.count; query++) {
        const int in_chunk = (own.first_query + query) / group;
        tokens[query] = own.first_token + in_chunk;
        heads[query] = own.kv_head * group + (own.first_query + query) % group;
        load_query(&task, query, tokens[query], heads[query], own.chunk->start + in_chunk);
    }
    attend(&task);
    for (int query = 0; query < own.count; query++)
        store_result(&task, query, tokens[query], heads[query]);
}

KERNEL(attention, Attention, count_tasks, run_attention);
