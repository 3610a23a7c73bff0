// Paged causal attention, with the same arithmetic for prefill and decode.
//
// A query is one token's one head; those that share a KV head are the rows of the tile. Keys
// are read from the cache in spans at fixed positions, with a running softmax. A masked key
// adds an exact zero, so a query's result does not depend on which others share its task.
#include <float.h>
#include <math.h>

#include "kv_cache.h"

enum { SPAN = 8 * BLOCK_TOKENS, TASK_QUERIES = 8 * TILE_ROWS };

typedef struct {
    const Op *op;
    const int32_t *blocks;
    int kv_head, count, dim, padded_dim;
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
    for (int c = 0; c < op->step->chunk_count; c++) tasks += tasks_per_head(op, op->step->chunks + c);
    return tasks * op->heads->kv_heads;
}

static int first_key(const Task *task, int query) {
    return max_int(0, task->key_count[query] - task->op->heads->window);
}

static void score_keys(const Task *task, int first, int rows, int span, int keys, float *scores) {
    Tile tile = {
        .operands = task->queries + operand_index(first, 0, task->dim),
        .depth = task->dim,
        .sums_stride = SPAN,
        .prefetch_bytes = first ? 0 : PAIR_BYTES,
    };
    for (int key = 0; key < keys; key += PANEL) {
        int block = task->blocks[(span + key) / BLOCK_TOKENS];
        tile.panel = cached_keys(task->op, block, task->kv_head) + key % BLOCK_TOKENS * task->dim;
        tile.prefetch = tile.panel + keys_size(task->op->heads);
        tile.sums = scores + key;
        multiply_tile(&tile, rows);
    }
}

// Turns one query's scores into weights, and rescales its sums if its largest score has grown.
static void weigh_keys(Task *task, int query, int span, int keys, float *scores, Operand *weights) {
    keys = round_up(keys, LANES);
    for (int key = max_int(0, task->key_count[query] - span); key < keys; key++)
        scores[key] = -INFINITY;
    for (int key = 0; key < min_int(keys, first_key(task, query) - span); key++)
        scores[key] = -INFINITY;
    Vec lane_largest = vec_splat(task->largest[query]);
    for (int key = 0; key < keys; key += LANES)
        lane_largest = vec_max(lane_largest, vec_load(scores + key));
    float largest = vec_largest(lane_largest);
    Vec total = task->weight_sums[query];
    if (span > first_key(task, query) && largest != task->largest[query]) {
        Vec factor = vec_exp2(vec_splat(task->largest[query] - largest));
        float *sums = task->value_sums + query * task->padded_dim;
        for (int at = 0; at < task->padded_dim; at += LANES)
            vec_store(sums + at, vec_load(sums + at) * factor);
        total *= factor;
    }
    for (int key = 0; key < keys; key += LANES) {
        Vec weight = vec_exp2(vec_load(scores + key) - largest);
        vec_store_operands(weights + operand_index(0, key, SPAN), weight);
        total += weight;
    }
    task->largest[query] = largest;
    task->weight_sums[query] = total;
}

static void add_values(Task *task, int first, int rows, int span, int keys, const Operand *weights) {
    Tile tile = {
        .operands = weights,
        .depth = round_up(keys, 2),
        .pages = task->blocks + span / BLOCK_TOKENS,
        .page_stride = block_size(task->op->heads),
        .sums_stride = task->padded_dim,
        .add_to_sums = span > first_key(task, first),
        .prefetch = weights,
    };
    for (int at = 0; at < task->padded_dim; at += PANEL) {
        tile.panel = cached_values(task->op, 0, task->kv_head) + at * BLOCK_TOKENS;
        tile.sums = task->value_sums + first * task->padded_dim + at;
        multiply_tile(&tile, rows);
    }
}

static void attend(Task *task) {
    float scores[TILE_ROWS * SPAN] __attribute__((aligned(64)));
    Operand weights[TILE_ROWS * SPAN] __attribute__((aligned(64)));
    const int end = task->key_count[task->count - 1];
    for (int span = first_key(task, 0) / SPAN * SPAN; span < end; span += SPAN)
        for (int first = 0; first < task->count; first += TILE_ROWS) {
            int rows = min_int(TILE_ROWS, task->count - first);
            int keys = min_int(SPAN, task->key_count[first + rows - 1] - span);
            if (keys <= 0 || span + SPAN <= first_key(task, first)) continue;
            score_keys(task, first, rows, span, keys, scores);
            for (int row = 0; row < rows; row++)
                weigh_keys(task, first + row, span, keys, scores + row * SPAN, weights + row * STRIP);
            add_values(task, first, rows, span, keys, weights);
        }
}

static void run_attention(const Op *op, int index, int thread) {
    const Chunk *chunk = op->step->chunks;
    int first_token = 0;
    for (int tasks; index >= (tasks = tasks_per_head(op, chunk) * op->heads->kv_heads); chunk++) {
        index -= tasks;
        first_token += chunk->length;
    }
    const int group = group_size(op), dim = op->heads->head_dim;
    const int first_query = index % tasks_per_head(op, chunk) * TASK_QUERIES;
    Task task;
    task.op = op;
    task.blocks = block_table(op->step, chunk->row);
    task.kv_head = index / tasks_per_head(op, chunk);
    task.count = min_int(TASK_QUERIES, chunk->length * group - first_query);
    task.dim = dim;
    task.padded_dim = round_up(dim, PANEL);

    int tokens[TASK_QUERIES], columns[TASK_QUERIES];
    for (int query = 0; query < task.count; query++) {
        int in_chunk = (first_query + query) / group;
        tokens[query] = first_token + in_chunk;
        columns[query] = (task.kv_head * group + (first_query + query) % group) * dim;
        task.key_count[query] = chunk->start + in_chunk + 1;
        task.largest[query] = -FLT_MAX;
        task.weight_sums[query] = vec_splat(0);
        const float *in = float_row(op->input, tokens[query], op->input_width) + columns[query];
        for (int at = 0; at < dim; at += LANES) {
            Vec scaled = vec_load_some(in + at, dim - at, 0) * (op->scale * LOG2_E);
            store_operands(task.queries, dim, query, at, scaled, LANES);
        }
    }
    attend(&task);
    for (int query = 0; query < task.count; query++) {
        float factor = 1 / vec_sum(task.weight_sums[query]);
        for (int at = 0; at < dim; at += LANES) {
            Vec mean = vec_load(task.value_sums + query * task.padded_dim + at) * factor;
            store_operands(op->output, op->output_width, tokens[query], columns[query] + at, mean,
                           dim - at);
        }
    }
}

EXPORT const Kernel attention = {count_tasks, run_attention};
