// Paged causal attention, with the same arithmetic for prefill and decode.
//
// A query is one token's one head; those that share a KV head are the rows of the tile. Keys
// are read from the cache in spans at fixed positions, with a running softmax. A masked key
// adds an exact zero, so a query's result does not depend on which others share its task.
#include <float.h>
#include <math.h>

#include "exp2.h"
#include "kv_cache.h"

enum { SPAN_BLOCKS = 8, SPAN = SPAN_BLOCKS * BLOCK_TOKENS, TASK_QUERIES = 8 * TILE_ROWS };

// Which queries a task has, and which part of the cache they read.
typedef struct {
    const Chunk *chunk;
    int first_token, first_query, count;
    const int32_t *blocks;
    int kv_head, first_block, end_block;
} Reader;

typedef struct {
    const Op *op;
    Reader reader, next_reader;
    const Bf16 *ahead[SPAN_BLOCKS];
    int dim, padded_dim;
    // By query:
    int key_count[TASK_QUERIES];
    float largest[TASK_QUERIES];
    Vec weight_sums[TASK_QUERIES];
    Operand queries[TASK_QUERIES * MAX_HEAD_DIM] __attribute__((aligned(64)));
    float value_sums[TASK_QUERIES * MAX_HEAD_DIM] __attribute__((aligned(64)));
} Task;

static int group_size(const Op *op) { return op->heads->heads / op->heads->kv_heads; }

static int tasks_per_head(const Op *op, const Chunk *chunk) {
    return ceil_div(chunk->length * group_size(op), TASK_QUERIES);
}

static int count_tasks(const Op *op) {
    int tasks = 0;
    for (int c = 0; c < op->step->chunk_count; c++)
        tasks += tasks_per_head(op, op->step->chunks + c);
    return tasks * op->heads->kv_heads;
}

static int first_key(const Task *task, int query) {
    return max_int(0, task->key_count[query] - task->op->heads->window);
}

// The first rows to read a span fetch, block for block, the cache that will be read next.
static void look_ahead(Task *task, int span) {
    const Reader *own = &task->reader, *next = &task->next_reader;
    const int distance = min_int(SPAN_BLOCKS, own->end_block - own->first_block);
    for (int at = 0; at < SPAN_BLOCKS; at++) {
        int block = span / BLOCK_TOKENS + at + distance;
        const Reader *reader = block < own->end_block ? own : next;
        if (reader == next)
            block = min_int(next->first_block + block - own->end_block, next->end_block - 1);
        task->ahead[at] = cached_keys(task->op, reader->blocks[block], reader->kv_head);
    }
}

static void score_keys(const Task *task, int first, int rows, int span, int keys, float *scores) {
    Tile tile = {
        .operands = task->queries + operand_index(first, 0, task->dim),
        .depth = task->dim,
        .sums_stride = SPAN,
        .prefetch_bytes = first ? 0 : PAIR_BYTES,
    };
    for (int key = 0; key < keys; key += PANEL) {
        const int block = task->reader.blocks[(span + key) / BLOCK_TOKENS];
        const int in_block = key % BLOCK_TOKENS * task->dim;
        tile.panel = cached_keys(task->op, block, task->reader.kv_head) + in_block;
        tile.prefetch = task->ahead[key / BLOCK_TOKENS] + in_block;
        tile.sums = scores + key;
        multiply_tile(&tile, rows);
    }
}

// Masks one query's scores, and rescales its sums for its new largest score.
INLINE void find_largest(Task *task, int query, int span, int keys, float *scores) {
    for (int key = max_int(0, task->key_count[query] - span); key < keys; key++)
        scores[key] = -INFINITY;
    for (int key = 0; key < min_int(keys, first_key(task, query) - span); key++)
        scores[key] = -INFINITY;
    const Vec before = vec_splat(task->largest[query]);
    Vec low = before, high = before;
    for (int key = 0; key < keys; key += PANEL) {
        low = vec_max(low, vec_load(scores + key));
        high = vec_max(high, vec_load(scores + key + LANES));
    }
    task->largest[query] = vec_largest(vec_max(low, high));
    if (span <= first_key(task, query)) return;
    const Vec factor = vec_rough_exp2(before - task->largest[query]);
    float *sums = task->value_sums + query * task->padded_dim;
    for (int at = 0, end = task->padded_dim; at < end; at += LANES)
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

static void add_values(Task *task, int first, int rows, int span, int keys,
                       const Operand *weights) {
    const Bf16 *pages[SPAN_BLOCKS];
    for (int at = 0; at * BLOCK_TOKENS < keys; at++)
        pages[at] = cached_keys(task->op, task->reader.blocks[span / BLOCK_TOKENS + at],
                                task->reader.kv_head);
    Tile tile = {
        .operands = weights,
        .depth = round_up(keys, 2),
        .pages = pages,
        .prefetch_pages = task->ahead,
        .prefetch_bytes = first ? 0 : PAIR_BYTES,
        .sums_stride = task->padded_dim,
        .add_to_sums = span > first_key(task, first),
    };
    for (int at = 0; at < task->padded_dim; at += PANEL) {
        tile.page_offset = keys_size(task->op->heads) + at * BLOCK_TOKENS;
        tile.sums = task->value_sums + first * task->padded_dim + at;
        multiply_tile(&tile, rows);
    }
}

static void attend(Task *task) {
    float scores[TILE_ROWS * SPAN] __attribute__((aligned(64)));
    Operand weights[TILE_ROWS * SPAN] __attribute__((aligned(64)));
    const int end = task->key_count[task->reader.count - 1];
    for (int span = first_key(task, 0) / SPAN * SPAN; span < end; span += SPAN) {
        look_ahead(task, span);
        for (int first = 0; first < task->reader.count; first += TILE_ROWS) {
            int rows = min_int(TILE_ROWS, task->reader.count - first);
            int keys = min_int(SPAN, task->key_count[first + rows - 1] - span);
            if (keys <= 0 || span + SPAN <= first_key(task, first)) continue;
            score_keys(task, first, rows, span, keys, scores);
            // Two loops, so that one row's work need not wait for its own largest score.
            const int scored = round_up(keys, PANEL);
            for (int row = 0; row < rows; row++)
                find_largest(task, first + row, span, scored, scores + row * SPAN);
            for (int row = 0; row < rows; row++)
                weigh_keys(task, first + row, scored, scores + row * SPAN, weights + row * STRIP);
            add_values(task, first, rows, span, keys, weights);
        }
    }
}

static Reader locate_task(const Op *op, int index) {
    Reader reader = {.chunk = op->step->chunks};
    for (int tasks; index >= (tasks = tasks_per_head(op, reader.chunk) * op->heads->kv_heads);) {
        index -= tasks;
        reader.first_token += reader.chunk++->length;
    }
    const Chunk *chunk = reader.chunk;
    const int group = group_size(op);
    reader.first_query = index % tasks_per_head(op, chunk) * TASK_QUERIES;
    reader.count = min_int(TASK_QUERIES, chunk->length * group - reader.first_query);
    reader.blocks = block_table(op->step, chunk->row);
    reader.kv_head = index / tasks_per_head(op, chunk);
    const int first_key = chunk->start + reader.first_query / group + 1 - op->heads->window;
    reader.first_block = max_int(0, first_key) / SPAN * SPAN_BLOCKS;
    const int last_key = chunk->start + (reader.first_query + reader.count - 1) / group;
    reader.end_block = last_key / BLOCK_TOKENS + 1;
    return reader;
}

static void run_attention(const Op *op, int index, int thread) {
    const Reader reader = locate_task(op, index);
    const int group = group_size(op), dim = op->heads->head_dim;
    Task task;
    task.op = op;
    task.reader = reader;
    task.next_reader = locate_task(op, min_int(index + 1, count_tasks(op) - 1));
    task.dim = dim;
    task.padded_dim = round_up(dim, PANEL);

    int tokens[TASK_QUERIES], columns[TASK_QUERIES];
    for (int query = 0; query < reader.count; query++) {
        int in_chunk = (reader.first_query + query) / group;
        tokens[query] = reader.first_token + in_chunk;
        columns[query] = (reader.kv_head * group + (reader.first_query + query) % group) * dim;
        task.key_count[query] = reader.chunk->start + in_chunk + 1;
        task.largest[query] = -FLT_MAX;
        task.weight_sums[query] = vec_splat(0);
        const float *in = float_row(op->input, tokens[query], op->input_width) + columns[query];
        for (int at = 0; at < dim; at += LANES) {
            Vec scaled = vec_load_some(in + at, dim - at, 0) * (op->scale * LOG2_E);
            store_operands(task.queries, dim, query, at, scaled, LANES);
        }
    }
    attend(&task);
    for (int query = 0; query < reader.count; query++) {
        float factor = 1 / vec_sum(task.weight_sums[query]);
        for (int at = 0; at < dim; at += LANES) {
            Vec mean = vec_load(task.value_sums + query * task.padded_dim + at) * factor;
            store_operands(op->output, op->output_width, tokens[query], columns[query] + at, mean,
                           dim - at);
        }
    }
}

EXPORT const Kernel attention = {count_tasks, run_attention};
