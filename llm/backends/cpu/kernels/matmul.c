// Operands times a packed matrix, with several ways to finish the sums.
// A task is one panel times one block of rows.
#include "exp2.h"
#include "matrix.h"
#include "step.h"

// A block of rows stays in the L2 cache while the panels stream past it.
enum { BLOCK_BYTES = 256 << 10, MIN_BLOCK_TILES = 4 };
enum { NEAR_BYTES = 2048 };

typedef void Finish(const Op *op, int row, int panel, Vec low, Vec high);

static int block_rows(const Op *op) {
    int row_bytes = op->input_width * (op->matrix->bits == 16 ? sizeof(Operand) : sizeof(Small));
    int most = max_int(MIN_BLOCK_TILES, BLOCK_BYTES / (TILE_ROWS * row_bytes));
    int tiles = max_int(1, ceil_div(*op->rows, TILE_ROWS));
    return ceil_div(tiles, ceil_div(tiles, most)) * TILE_ROWS;
}

static int count_tasks(const Op *op) {
    int blocks = op->routing ? op->routing->block_count : ceil_div(*op->rows, block_rows(op));
    return blocks * panel_count(op->matrix);
}

static RowBlock row_block(const Op *op, int index) {
    if (op->routing) return op->routing->blocks[index];
    int rows = block_rows(op);
    return (RowBlock){0, index * rows, min_int((index + 1) * rows, *op->rows)};
}

// What to fetch during a task: as a rule, the panel that this thread will multiply next.
static const uint8_t *memory_ahead(const Op *op, int task, int thread, const uint8_t *panel) {
    const int threads = op->step->threads, panels = panel_count(op->matrix);
    const Matrix *next = op->next_matrix;
    if (next && task + 1 == count_tasks(op) * (thread + 1) / threads)
        return panel_at(next, panel_count(next) * thread / threads);
    // With so little arithmetic, memory is faster read as one stream than as two.
    if (*op->rows == 1 && op->matrix->bits > 4) return panel + NEAR_BYTES;
    if ((task + 1) % panels) return panel + panel_bytes(op->input_width, op->matrix->bits);
    const int block = (task + 1) / panels;
    bool has_expert = op->routing && block < op->routing->block_count;
    return panel_at(op->matrix, has_expert ? op->routing->blocks[block].matrix * panels : 0);
}

// Meanwhile fetches the part of `next` that is to a panel as these rows are to their block.
INLINE void multiply_rows(const Op *op, const uint8_t *panel, const uint8_t *next, RowBlock block,
                          int row, int rows, float *sums) {
    const int depth = op->input_width, bits = op->matrix->bits;
    const int steps = bits == 16 ? depth / 2 : ceil_div(depth, GROUP);
    const int step_bytes = bits == 16 ? PAIR_BYTES : group_bytes(bits);
    const int from = step_bytes * (row - block.first) / (block.end - block.first);
    const int to = step_bytes * (row + rows - block.first) / (block.end - block.first);
    if (bits == 16) {
        Tile tile = {
            .operands = (const Operand *)op->input + operand_index(row, 0, depth),
            .panel = (const Bf16 *)panel,
            .depth = depth,
            .sums = sums,
            .sums_stride = PANEL,
            .prefetch = next + from * steps,
            .prefetch_bytes = to - from,
        };
        multiply_tile(&tile, rows);
    } else {
        QuantizedTile tile = {
            .operands = (const OperandGroup *)op->input + group_index(row, 0, depth),
            .panel = panel,
            .groups = steps,
            .sums = sums,
            .prefetch = next + from * steps,
            .prefetch_bytes = to - from,
        };
        multiply_quantized_tile(&tile, rows, bits);
    }
}

INLINE void run_task(const Op *op, int task, int thread, Finish finish) {
    const int panels = panel_count(op->matrix), index = task % panels;
    const RowBlock block = row_block(op, task / panels);
    const uint8_t *panel = panel_at(op->matrix, (size_t)block.matrix * panels + index);
    const uint8_t *next = memory_ahead(op, task, thread, panel);
    const float *bias = op->matrix->bias;
    float sums[TILE_ROWS][PANEL] __attribute__((aligned(64)));
    const int tile_rows = op->matrix->bits == 16 ? TILE_ROWS : QUANTIZED_ROWS;
    for (int row = block.first; row < block.end; row += tile_rows) {
        int rows = min_int(tile_rows, block.end - row);
        multiply_rows(op, panel, next, block, row, rows, sums[0]);
        for (int r = 0; r < rows; r++) {
            Vec low = vec_load(sums[r]), high = vec_load(sums[r] + LANES);
            if (bias) {
                low += vec_load(bias + index * PANEL);
                high += vec_load(bias + index * PANEL + LANES);
            }
            finish(op, row + r, index, low, high);
        }
    }
}

INLINE float *output_at(const Op *op, int row, int panel) {
    return float_row(op->output, row, op->output_width) + panel * PANEL;
}

INLINE void store_scaled(const Op *op, int row, int panel, Vec low, Vec high) {
    float *out = output_at(op, row, panel);
    vec_store(out, low * op->scale);
    vec_store(out + LANES, high * op->scale);
}

INLINE void add_scaled(const Op *op, int row, int panel, Vec low, Vec high) {
    float *out = output_at(op, row, panel);
    vec_store(out, vec_fma(low, vec_splat(op->scale), vec_load(out)));
    vec_store(out + LANES, vec_fma(high, vec_splat(op->scale), vec_load(out + LANES)));
}

// Both activations are the gate times a sigmoid.
INLINE void store_gated(const Op *op, int row, int panel, Vec gate, Vec up, Vec sigmoid_of) {
    Vec decay = vec_exp2(vec_min(vec_splat(126), sigmoid_of * -LOG2_E));
    Vec gated = gate / (1 + decay) * up;
    store_operands(op->output, op->output_width, row, panel * LANES, gated, LANES);
}

INLINE void store_silu(const Op *op, int row, int panel, Vec gate, Vec up) {
    store_gated(op, row, panel, gate, up, gate);
}

INLINE void store_gelu_tanh(const Op *op, int row, int panel, Vec gate, Vec up) {
    store_gated(op, row, panel, gate, up, gate * (1.59576912f + 0.0713548163f * gate * gate));
}

static void run_linear(const Op *op, int task, int thread) {
    run_task(op, task, thread, store_scaled);
}

static void run_add_linear(const Op *op, int task, int thread) {
    run_task(op, task, thread, add_scaled);
}

static void run_silu(const Op *op, int task, int thread) { run_task(op, task, thread, store_silu); }

static void run_gelu_tanh(const Op *op, int task, int thread) {
    run_task(op, task, thread, store_gelu_tanh);
}

EXPORT const Kernel linear = {count_tasks, run_linear};
EXPORT const Kernel add_linear = {count_tasks, run_add_linear};
EXPORT const Kernel gated_silu = {count_tasks, run_silu};
EXPORT const Kernel gated_gelu_tanh = {count_tasks, run_gelu_tanh};
