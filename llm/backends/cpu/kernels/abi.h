// What Python and the kernels share. abi.py mirrors it, field for field.
#pragma once

#include <stddef.h>
#include <stdint.h>

#define EXPORT __attribute__((visibility("default")))

enum { BLOCK_TOKENS = 32, MAX_HEAD_DIM = 256, NO_TOKEN = -1 };

typedef uint16_t Bf16;

// How this build wants its data laid out; see tile.h and quantized.h.
typedef struct {
    int32_t panel, tile_rows, strip, operand_bytes, group, operand_group_bytes, max_head_dim;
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
    int32_t threads, tokens_stride, block_tables_stride, masks_stride;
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

// One packed matrix, or a stack of them.
typedef struct {
    int32_t inputs, outputs, bits, is_gated;
    uint8_t *panels;
    const float *bias;  // In the panels' order.
    // If quantized, [matrix][input]: what operands are multiplied by, and weights were divided by.
    const float *input_scales;
} Matrix;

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
    const Matrix *matrix;
    const Matrix *next_matrix;  // What the next matmul reads, to prefetch; NULL if unknown.
    const float *norm;  // For rope_cache, that of the queries, then that of the keys.
    void *memory;  // A layer's KV cache, or scratch memory.
    const Heads *heads;
    Routing *routing;
    int32_t input_width, output_width;
    float scale;  // A norm's epsilon.
};
