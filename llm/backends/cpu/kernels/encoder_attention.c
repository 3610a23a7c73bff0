// Attention in both directions within each chunk, which is a whole input. It has no cache.
//
// A task is one head of one block of a chunk's queries. It packs the keys and values that those
// can see into panels, a span at a time. Blocks and spans depend only on the chunk's own length,
// so nothing else in the step can change a bit.
#include "kv_cache.h"
#include "softmax.h"

// Each block packs its keys anew, so smaller ones would spend much of their time on that.
enum { BLOCK_TILES = (SPAN + TILE_ROWS - 1) / TILE_ROWS, BLOCK_QUERIES = BLOCK_TILES * TILE_ROWS };

_Static_assert(MAX_ENCODER_HEAD_DIM <= (int)SCORES_STRIDE, "sums share their memory with scores");

// See `EncoderAttentionSpec` in ops/encoder_attention.py.
STRUCT(EncoderAttention,
    const Step *step;
    Heads queries, keys;
    Activation values, output;
    int32_t heads, head_dim, radius;
    float scale;
    const float *distance_bias;  // [head][distances], or NULL.
    int32_t distances;
);

typedef struct {
    int first_token, length;  // Of its chunk.
    int head, first_query, queries;
} Task;

// What a task works in.
typedef struct {
    EncoderAttention attention;  // A copy, which stores cannot alias.
    Task task;
    int value_dim;  // Padded to whole panels.
    Softmax totals[BLOCK_QUERIES];
    _Alignas(64) Operand queries[BLOCK_QUERIES * MAX_ENCODER_HEAD_DIM];
    _Alignas(64) Bf16 keys[SPAN * MAX_ENCODER_HEAD_DIM];  // One output for each key.
    _Alignas(64) Bf16 values[SPAN * MAX_ENCODER_HEAD_DIM];  // One output for each dimension.
    _Alignas(64) float value_sums[BLOCK_QUERIES * MAX_ENCODER_HEAD_DIM];
} Scratch;

INLINE int block_count(const Chunk *chunk) { return ceil_div(chunk->length, BLOCK_QUERIES); }

static int count_tasks(const EncoderAttention *attention) {
    int blocks = 0;
    for (int at = 0; at < attention->step->chunk_count; at++)
        blocks += block_count(attention->step->chunks + at);
    return blocks * attention->heads;
}

static Task locate_task(const EncoderAttention *attention, int index) {
    const Chunk *chunk = attention->step->chunks;
    int block = index / attention->heads, first_token = 0;
    for (; block >= block_count(chunk); chunk++) {
        block -= block_count(chunk);
        first_token += chunk->length;
    }
    const int rows = even_block_rows(chunk->length, BLOCK_TILES);
    return (Task){
        .first_token = first_token,
        .length = chunk->length,
        .head = index % attention->heads,
        .first_query = block * rows,
        .queries = min_int(rows, chunk->length - block * rows),
    };
}

INLINE int first_visible(const Scratch *scratch, int position) {
    return max_int(0, position - scratch->attention.radius);
}

INLINE int end_visible(const Scratch *scratch, int position) {
    return min_int(scratch->task.length, position + scratch->attention.radius + 1);
}

static void load_queries(Scratch *scratch) {
    const EncoderAttention *attention = &scratch->attention;
    const Task task = scratch->task;
    const int dim = attention->head_dim, first = task.first_token + task.first_query;
    const float scale = attention->scale * LOG2_E;
    for (int query = 0; query < task.queries; query++) {
        float values[MAX_ENCODER_HEAD_DIM];
        prepare_head(&attention->queries, first + query, task.head, dim, values);
        for (int at = 0; at < dim; at += LANES)
            store_operands(scratch->queries, dim, query, at,
                           vec_load_some(values + at, dim - at, 0) * scale, LANES);
    }
}

static void pack_keys(Scratch *scratch, int start, int count) {
    const EncoderAttention *attention = &scratch->attention;
    const int dim = attention->head_dim, first = scratch->task.first_token + start;
    // What the last panel has no keys for is masked, but must still be numbers.
    if (count % PANEL)
        memset(scratch->keys + count / PANEL * PANEL * dim, 0, PANEL * dim * sizeof(Bf16));
    for (int key = 0; key < count; key++) {
        float exact[MAX_ENCODER_HEAD_DIM];
        prepare_head(&attention->keys, first + key, scratch->task.head, dim, exact);
        Bf16 rounded[MAX_ENCODER_HEAD_DIM], *to = scratch->keys + panel_index(key, 0, dim);
        for (int at = 0; at < dim; at++) rounded[at] = float_to_bf16(exact[at]);
        for (int at = 0; at < dim; at += 2) {
            memcpy(to + at * PANEL, rounded + at, 2 * sizeof(Bf16));
            __asm__("");  // Keeps GCC from making this loop a scatter, which is slow on AMD.
        }
    }
}

// Rounds two vectors to bf16, and interleaves them.
INLINE Vec as_pairs(Vec even, Vec odd) {
    const Bits low = (Bits)even, high = (Bits)odd;
    return (Vec)((low + 0x7fff + (low >> 16 & 1)) >> 16 |
                 ((high + 0x7fff + (high >> 16 & 1)) & 0xffff0000));
}

static void pack_values(Scratch *scratch, int start, int count) {
    const Activation values = scratch->attention.values;
    const int dim = scratch->attention.head_dim, column = scratch->task.head * dim;
    const int first = scratch->task.first_token + start, padded = scratch->value_dim;
    for (int key = 0; key < count; key += 2)
        for (int at = 0; at < padded; at += LANES) {
            const Vec even = load_columns(&values, first + key, column + at, dim - at);
            const Vec odd = key + 1 < count
                                ? load_columns(&values, first + key + 1, column + at, dim - at)
                                : vec_splat(0);
            vec_store(scratch->values + panel_index(at, key, SPAN), as_pairs(even, odd));
        }
}

// `distance` is that of the first key from the query.
INLINE void add_distance_bias(const Scratch *scratch, int distance, int keys, float *scores) {
    const int distances = scratch->attention.distances;
    const float *bias = scratch->attention.distance_bias + scratch->task.head * distances +
                        distances / 2 + distance;
    const int whole = min_int(round_up(keys, LANES), distances - distances / 2 - distance);
    for (int key = 0; key < keys; key += LANES)
        vec_store(scores + key, vec_fma(vec_load_some(bias + key, whole - key, 0),
                                        vec_splat(LOG2_E), vec_load(scores + key)));
}

// Merges a span's partial into a query's totals. The last span that it sees gives its result.
INLINE void keep_partial(Scratch *scratch, int query, int start, int end, const Softmax *partial,
                         const float *sums) {
    const int position = scratch->task.first_query + query, dim = scratch->attention.head_dim;
    const int first_key = first_visible(scratch, position);
    const int end_key = end_visible(scratch, position);
    if (end <= first_key || start >= end_key) return;
    if (start > first_key || end < end_key) {
        float *totals = scratch->value_sums + query * scratch->value_dim;
        merge_partial(scratch->totals + query, totals, partial, sums, scratch->value_dim,
                      start <= first_key);
        partial = scratch->totals + query, sums = totals;
    }
    if (end < end_key) return;
    const Activation output = scratch->attention.output;
    const int token = scratch->task.first_token + position, column = scratch->task.head * dim;
    const float factor = 1 / vec_sum(partial->weights);
    for (int at = 0; at < dim; at += LANES)
        store_columns(&output, token, column + at, vec_load(sums + at) * factor, dim - at);
}

// Takes the tile of queries from `first` through the packed span.
static void attend_span(Scratch *scratch, int first, int span_start, int span_end) {
    const int rows = min_int(TILE_ROWS, scratch->task.queries - first);
    const int position = scratch->task.first_query + first, dim = scratch->attention.head_dim;
    const int skipped = max_int(0, first_visible(scratch, position) - span_start) / PANEL * PANEL;
    const int start = span_start + skipped;
    const int keys = min_int(span_end, end_visible(scratch, position + rows - 1)) - start;
    if (keys <= 0) return;
    // The values' sums take the place of the scores, which keeps the work within the L1 cache.
    _Alignas(64) float scores[TILE_ROWS * SCORES_STRIDE];
    _Alignas(64) Operand weights[TILE_ROWS * SPAN];
    Softmax partials[TILE_ROWS];
    Tile tile = {
        .operands = scratch->queries + operand_index(first, 0, dim),
        .depth = dim,
        .sums_stride = SCORES_STRIDE,
        .prefetch = scores,  // All is in the cache already.
    };
    for (int key = 0; key < keys; key += PANEL) {
        tile.panel = scratch->keys + (skipped + key) * dim;
        tile.sums = scores + key;
        multiply_tile(&tile, rows);
    }
    const int scored = round_up(keys, PANEL);
    for (int row = 0; scratch->attention.distance_bias && row < rows; row++)
        add_distance_bias(scratch, start - position - row, keys, scores + row * SCORES_STRIDE);
    for (int row = 0; row < rows; row++)
        partials[row].largest =
            find_largest(first_visible(scratch, position + row) - start,
                         min_int(keys, end_visible(scratch, position + row) - start), scored,
                         scores + row * SCORES_STRIDE);
    for (int row = 0; row < rows; row++)
        partials[row].weights =
            weigh_keys(partials[row].largest, scored, scores + row * SCORES_STRIDE, NULL,
                       weights + row * STRIP);
    tile.operands = weights;
    tile.depth = round_up(keys, 2);
    for (int at = 0; at < scratch->value_dim; at += PANEL) {
        tile.panel = scratch->values + panel_index(at, skipped, SPAN);
        tile.sums = scores + at;
        multiply_tile(&tile, rows);
    }
    for (int row = 0; row < rows; row++)
        keep_partial(scratch, first + row, span_start, span_end, partials + row,
                     scores + row * SCORES_STRIDE);
}

// Prefetches as many of the next task's rows as the tile from `first` is of this task's. They lie
// too far apart for the processor to foresee.
static void prefetch_next(const Scratch *scratch, const Task *next, int first) {
    const EncoderAttention *attention = &scratch->attention;
    const int dim = attention->head_dim, column = next->head * dim, own = scratch->task.queries;
    const int end = min_int(first + TILE_ROWS, own) * next->queries / own;
    for (int query = first * next->queries / own; query < end; query++) {
        const int token = next->first_token + next->first_query + query;
        prefetch_columns(&attention->queries.input, token, column, dim);
        prefetch_columns(&attention->keys.input, token, column, dim);
        prefetch_columns(&attention->values, token, column, dim);
    }
}

static void run_encoder_attention(const EncoderAttention *attention, int index, int thread) {
    Scratch scratch;  // Too large to clear.
    scratch.attention = *attention;
    const Task task = scratch.task = locate_task(attention, index);
    scratch.value_dim = round_up(attention->head_dim, PANEL);
    const Task next = locate_task(attention, min_int(index + 1, count_tasks(attention) - 1));
    load_queries(&scratch);
    const int end_key = end_visible(&scratch, task.first_query + task.queries - 1);
    for (int start = first_visible(&scratch, task.first_query); start < end_key; start += SPAN) {
        const int end = min_int(start + SPAN, end_key);
        pack_keys(&scratch, start, end - start);
        pack_values(&scratch, start, end - start);
        for (int first = 0; first < task.queries; first += TILE_ROWS) {
            if (end == end_key) prefetch_next(&scratch, &next, first);
            attend_span(&scratch, first, start, end);
        }
    }
}

KERNEL(encoder_attention, EncoderAttention, count_tasks, run_encoder_attention);
