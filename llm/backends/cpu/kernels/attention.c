// Paged causal attention, with the same arithmetic for prefill and decode.
//
// The queries that share a KV head are the rows of the tile. A masked key adds an exact zero, so a
// query's result does not depend on which others share its task.
#include "attention_partials.h"
#include "quantize.h"

_Static_assert(SCORES_STRIDE <= (int)MAX_HEAD_DIM, "scores share their memory with sums");

// What a task works in.
typedef struct {
    const Attention *attention;
    Task own, next;
    const uint8_t *prefetched[SPAN_PAGES];
    int key_dim, value_dim;  // The latter is padded to whole panels.
    // By query:
    int first_key[TASK_QUERIES], end_key[TASK_QUERIES];
    Softmax totals[TASK_QUERIES];
    _Alignas(64) union {
        Operand queries[TASK_QUERIES * MAX_HEAD_DIM];
        QuantizedSegment quantized_queries[TASK_QUERIES / QUANTIZED_ROWS * MAX_HEAD_DIM / SEGMENT];
    };
    _Alignas(64) float value_sums[TASK_QUERIES * MAX_HEAD_DIM];
    // From an 8-bit cache, one span's values as whole numbers, and their scales:
    _Alignas(64) Bf16 widened[SPAN * MAX_HEAD_DIM];
    _Alignas(64) float value_scales[SPAN];
} Scratch;

INLINE const uint8_t *page_at(const Scratch *scratch, const Task *task, int index) {
    const Attention *attention = scratch->attention;
    return cached_keys(attention->step, &attention->kv, task->pages[index], task->kv_head);
}

// Lists the pages that will be read after those from `start` on: this task's, then the next one's.
// The first tile of queries prefetches them while it multiplies.
static void choose_prefetched(Scratch *scratch, int start) {
    const Task *own = &scratch->own, *next = &scratch->next;
    const int distance = min_int(SPAN_PAGES, own->end_page - own->first_page);
    for (int at = 0; at < SPAN_PAGES; at++) {
        const int page = start / PAGE_TOKENS + at + distance;
        const int in_next = min_int(next->first_page + page - own->end_page, next->end_page - 1);
        scratch->prefetched[at] =
            page < own->end_page ? page_at(scratch, own, page) : page_at(scratch, next, in_next);
    }
}

// Scores `rows` queries from `first` against `keys` keys from position `start`.
static void score_keys(const Scratch *scratch, int first, int rows, int start, int keys,
                       float *scores) {
    Tile tile = {
        .operands = scratch->queries + operand_index(first, 0, scratch->key_dim),
        .depth = scratch->key_dim,
        .sums_stride = SCORES_STRIDE,
        .prefetch_bytes = first ? 0 : PAIR_BYTES,
    };
    for (int key = 0; key < keys; key += PANEL) {
        const int in_page = key % PAGE_TOKENS * scratch->key_dim * sizeof(Bf16);
        const uint8_t *page = page_at(scratch, &scratch->own, (start + key) / PAGE_TOKENS);
        tile.panel = (const Bf16 *)(page + in_page);
        tile.prefetch = scratch->prefetched[key / PAGE_TOKENS] + in_page;
        tile.sums = scores + key;
        multiply_tile(&tile, rows);
    }
}

static void score_key_bytes(const Scratch *scratch, int first, int rows, int start, int keys,
                            float *scores) {
    const int dim = scratch->key_dim;
    QuantizedTile tile = {
        .depth = round_up(dim, SEGMENT),
        .group = MAX_GROUP,
        .sums_stride = SCORES_STRIDE,
    };
    for (int key = 0; key < keys; key += PANEL) {
        const int in_page = key % PAGE_TOKENS / PANEL * panel_bytes(dim, 8);
        tile.panel = page_at(scratch, &scratch->own, (start + key) / PAGE_TOKENS) + in_page;
        tile.prefetch.from = (const char *)scratch->prefetched[key / PAGE_TOKENS] + in_page;
        for (int row = 0; row < rows; row += QUANTIZED_ROWS) {
            tile.operands = scratch->quantized_queries + segment_index(first + row, 0, dim);
            tile.prefetch.bytes = first + row ? 0 : panel_bytes(dim, 8);
            tile.sums = scores + row * SCORES_STRIDE + key;
            multiply_quantized_tile(&tile, min_int(QUANTIZED_ROWS, rows - row), 8);
        }
    }
}

// Turns the task's pages of a span into bf16, once for all its queries. Bytes fit bf16 exactly.
// Multiplying bytes instead would round the small weights of a softmax to nothing.
static void widen_values(Scratch *scratch, int span) {
    const Task *own = &scratch->own;
    const int first_page = max_int(span * SPAN_PAGES, own->first_page);
    const int end_key = scratch->end_key[own->count - 1], count = PAGE_TOKENS * scratch->value_dim;
    const size_t offset = keys_bytes(&scratch->attention->kv);
    for (int page = first_page; page < min_int((span + 1) * SPAN_PAGES, own->end_page); page++) {
        const uint8_t *from = page_at(scratch, own, page) + offset;
        const char *ahead = (const char *)scratch->prefetched[page - first_page] + offset;
        float *scales = scratch->value_scales + page % SPAN_PAGES * PAGE_TOKENS;
        memcpy(scales, from, VALUE_SCALES_BYTES);
        // The page's last owner may have left a NaN after the last token.
        for (int at = end_key - page * PAGE_TOKENS; at < PAGE_TOKENS; at++) scales[at] = 0;
        prefetch_range(ahead, VALUE_SCALES_BYTES);
        Bf16 *to = scratch->widened + page % SPAN_PAGES * count;
        for (int at = 0; at < count; at += 2 * LANES) {
            __builtin_prefetch(ahead + VALUE_SCALES_BYTES + at, 0, INTO_L2);
            vec_store(to + at, vec_widen_bytes(from + VALUE_SCALES_BYTES + at));
        }
    }
}

// Scores are logarithms to base 2 here, and so is the cap.
INLINE void cap_scores(float cap, int keys, float *scores) {
    for (int key = 0; key < keys; key += LANES)
        vec_store(scores + key, vec_tanh(vec_load(scores + key) * (1 / cap)) * cap);
}

static void sum_values(const Scratch *scratch, int first, int rows, int start, int keys,
                       const Operand *weights, float *sums) {
    const KvCache *kv = &scratch->attention->kv;
    const bool is_widened = kv->bits == 8;
    const uint8_t *pages[SPAN_PAGES];
    for (int at = 0; at * PAGE_TOKENS < keys; at++) {
        const int key = start + at * PAGE_TOKENS;
        const Bf16 *widened = scratch->widened + key % SPAN * scratch->value_dim;
        pages[at] = is_widened ? (const uint8_t *)widened
                               : page_at(scratch, &scratch->own, key / PAGE_TOKENS);
    }
    Tile tile = {
        .operands = weights,
        .depth = round_up(keys, 2),
        .pages = pages,
        .prefetch_pages = scratch->prefetched,
        .prefetch_bytes = first || is_widened ? 0 : PAIR_BYTES,
        .sums_stride = scratch->value_dim,
    };
    for (int at = 0; at < scratch->value_dim; at += PANEL) {
        tile.page_offset = (is_widened ? 0 : keys_bytes(kv)) + at * PAGE_TOKENS * sizeof(Bf16);
        tile.sums = sums + at;
        multiply_tile(&tile, rows);
    }
}

// Merges a query's partial into its totals, or leaves it for merge_attention.
INLINE void keep_partial(Scratch *scratch, int query, int span, const Softmax *partial,
                         const float *sums) {
    const int dim = scratch->value_dim, first_span = scratch->first_key[query] / SPAN;
    if (span < first_span || span * SPAN >= scratch->end_key[query]) return;
    if (!scratch->own.plan.is_split)
        return merge_partial(scratch->totals + query, scratch->value_sums + query * dim, partial,
                             sums, dim, span == first_span);
    const Task *own = &scratch->own;
    Softmax *kept =
        partial_at(scratch->attention, &own->plan, own->kv_head, own->first_query + query, span);
    merge_partial(kept, (float *)(kept + 1), partial, sums, dim, true);
}

// Takes the tile of queries from `first` through one span.
static void attend_span(Scratch *scratch, int span, int first) {
    const int rows = min_int(TILE_ROWS, scratch->own.count - first);
    // The pages behind a window may already belong to another sequence.
    const int start = max_int(span * SPAN, scratch->first_key[first] / PAGE_TOKENS * PAGE_TOKENS);
    const int keys = min_int((span + 1) * SPAN, scratch->end_key[first + rows - 1]) - start;
    if (keys <= 0) return;
    // The values' sums take the place of the scores, which keeps the work within the L1 cache.
    float scores[TILE_ROWS * MAX_HEAD_DIM] __attribute__((aligned(64))), *sums = scores;
    Operand weights[TILE_ROWS * SPAN] __attribute__((aligned(64)));
    Softmax partials[TILE_ROWS];
    const bool has_bytes = scratch->attention->kv.bits == 8;
    (has_bytes ? score_key_bytes : score_keys)(scratch, first, rows, start, keys, scores);
    // Separate loops, so that one row's work need not wait for its own largest score.
    const float cap = scratch->attention->soft_cap * LOG2_E;
    const int scored = round_up(keys, PANEL);
    for (int row = 0; cap && row < rows; row++)
        cap_scores(cap, scored, scores + row * SCORES_STRIDE);
    for (int row = 0; row < rows; row++)
        partials[row].largest =
            find_largest(scratch->first_key[first + row] - start,
                         scratch->end_key[first + row] - start, scored,
                         scores + row * SCORES_STRIDE);
    const float *scales = has_bytes ? scratch->value_scales + start % SPAN : NULL;
    for (int row = 0; row < rows; row++)
        partials[row].weights =
            weigh_keys(partials[row].largest, scored, scores + row * SCORES_STRIDE, scales,
                       weights + row * STRIP);
    sum_values(scratch, first, rows, start, keys, weights, sums);
    for (int row = 0; row < rows; row++)
        keep_partial(scratch, first + row, span, partials + row, sums + row * scratch->value_dim);
}

static void quantize_query(Scratch *scratch, int query, const float *values, float scale) {
    const int dim = scratch->key_dim;
    QuantizedSegment *out = scratch->quantized_queries + segment_index(query, 0, dim);
    for (int first = 0; first < dim; first += MAX_GROUP, out += MAX_GROUP / SEGMENT) {
        const int depth = group_depth(first, dim, 8);
        Vec group[GROUP_VECS];
        // Rotating both the query and the keys multiplies by the segment's size.
        for (int v = 0, at = first; v < depth / LANES; v++, at += LANES)
            group[v] = vec_load_some(values + at, dim - at, 0) * (scale / SEGMENT);
        quantize_group(group, depth, out, query % QUANTIZED_ROWS);
    }
}

static void load_query(Scratch *scratch, int query, int token, int head, int position) {
    const Attention *attention = scratch->attention;
    const int dim = scratch->key_dim;
    scratch->first_key[query] = first_visible(attention, position);
    scratch->end_key[query] = last_visible(attention, token, position) + 1;
    float values[MAX_HEAD_DIM], scale = attention->scale * LOG2_E;
    if (attention->scaling_period) {
        const int periods = (position + attention->scaling_offset) / attention->scaling_period;
        scale *= 1 + attention->scaling_strength * log1pf(periods);
    }
    prepare_head(&attention->queries, token, head, dim, values);
    if (attention->kv.bits == 8) return quantize_query(scratch, query, values, scale);
    for (int at = 0; at < dim; at += LANES)
        store_operands(scratch->queries, dim, query, at,
                       vec_load_some(values + at, dim - at, 0) * scale, LANES);
}

static void run_attention(const Attention *attention, int index, int thread) {
    const Task own = locate_task(attention, index);
    const int group = group_size(attention);
    Scratch scratch;  // Too large to clear.
    scratch.attention = attention;
    scratch.own = own;
    scratch.next = locate_task(attention, min_int(index + 1, count_attention_tasks(attention) - 1));
    scratch.key_dim = attention->kv.key_dim;
    scratch.value_dim = padded_value_dim(attention);

    for (int query = own.first_query; query < own.first_query + own.count; query++)
        prefetch_columns(&attention->queries.input, own.plan.first_token + query / group,
                         (own.kv_head * group + query % group) * scratch.key_dim, scratch.key_dim);
    for (int query = 0; query < own.count; query++) {
        const int in_chunk = (own.first_query + query) / group;
        const int head = own.kv_head * group + (own.first_query + query) % group;
        load_query(&scratch, query, own.plan.first_token + in_chunk, head,
                   own.plan.chunk->start + in_chunk);
    }
    for (int span = own.first_page / SPAN_PAGES; span * SPAN_PAGES < own.end_page; span++) {
        choose_prefetched(&scratch, max_int(span * SPAN, own.first_page * PAGE_TOKENS));
        if (attention->kv.bits == 8) widen_values(&scratch, span);
        for (int first = 0; first < own.count; first += TILE_ROWS)
            attend_span(&scratch, span, first);
    }
    for (int query = 0; !own.plan.is_split && query < own.count; query++)
        store_result(attention, &own.plan, own.kv_head, own.first_query + query,
                     scratch.totals + query, scratch.value_sums + query * scratch.value_dim);
}

KERNEL(attention, Attention, count_attention_tasks, run_attention);
