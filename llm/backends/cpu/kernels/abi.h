// What Python and the kernels share. abi.py mirrors it, field for field.
#pragma once

#include <stddef.h>
#include <stdint.h>

#define EXPORT __attribute__((visibility("default")))

enum { BLOCK_TOKENS = 32, MAX_HEAD_DIM = 256, NO_TOKEN = -1 };

typedef uint16_t Bf16;

// How this build wants its data laid out; see tile.h.
typedef struct {
    int32_t lanes, panel, tile_rows, strip, operand_bytes, max_head_dim;
} Layout;

typedef struct {
    int32_t row, start, length, logits, is_prompt;
} Chunk;

typedef struct {
    int32_t logits_index, row;
} Pick;

typedef struct {
    float temperature, top_p, min_p;
    int32_t top_k;
    double draw;
    int64_t is_masked;
} Sampling;

// All that changes from step to step. Ops only point here, so a recorded list can be replayed.
typedef struct {
    int32_t chunk_count, token_count, logit_count, pick_count;
    int32_t tokens_stride, block_tables_stride, masks_stride;
    const Chunk *chunks;
    const Pick *picks;
    // By row:
    const int32_t *tokens, *block_tables;
    const Sampling *sampling;
    const uint32_t *masks;
    const volatile int32_t *abandoned;
} Step;

typedef struct {
    int32_t heads, kv_heads, head_dim, rope_width, window;
    const float *rope_table;  // [position][cosines, then sines]
} Heads;

// Rows that are multiplied by one matrix of a stack.
typedef struct {
    int32_t matrix, first, end;
} RowBlock;

// Where a mixture of experts has sent each row; see experts.c.
typedef struct {
    int32_t experts, active, normalized, block_count;
    RowBlock *blocks;
    // [row][active]:
    int32_t *places;
    float *shares;
} Routing;

typedef struct Op Op;

// An op is cut into tasks that any thread may run, in any order.
typedef struct {
    int (*count_tasks)(const Op *op);
    void (*run_task)(const Op *op, int task, int thread);
} Kernel;

struct Op {
    const Kernel *kernel;
    const Step *step;
    const int32_t *rows;  // One of the step's counts.
    void *input, *output;
    void *weights;  // A packed matrix, a norm's vector, a layer's KV cache, or scratch memory.
    const float *bias;  // Or the weights of the queries' norm, then of the keys'.
    const Heads *heads;
    Routing *routing;
    int32_t input_width, output_width;
    float scale;  // A norm's epsilon.
};
