// Operands times a packed matrix, with several ways to finish the sums.
// A task is one panel times one block of rows.
#include "step.h"

// A block of rows stays in the L2 cache while the panels stream past it.
enum { BLOCK_BYTES = 256 << 10, MIN_BLOCK_GROUPS = 4 };

typedef void Finish(const Op *op, int row, int panel, Vec low, Vec high);

static int block_rows(const Op *op) {
    int group_bytes = TILE_ROWS * op->input_width * sizeof(Operand);
    int most = max_int(MIN_BLOCK_GROUPS, BLOCK_BYTES / group_bytes);
    int groups = max_int(1, ceil_div(*op->rows, TILE_ROWS));
    return ceil_div(groups, ceil_div(groups, most)) * TILE_ROWS;
}

static int count_tasks(const Op *op, int panels) {
    return (op->routing ? op->routing->block_count : ceil_div(*op->rows, block_rows(op))) * panels;
}

static RowBlock row_block(const Op *op, int index) {
    if (op->routing) return op->routing->blocks[index];
    int rows = block_rows(op);
    return (RowBlock){0, index * rows, min_int((index + 1) * rows, *op->rows)};
}

INLINE void run_task(const Op *op, int task, int panels, Finish finish) {
    const RowBlock block = row_block(op, task / panels);
    const int panel = task % panels, depth = op->input_width, first = block.first, end = block.end;
    float sums[TILE_ROWS][PANEL] __attribute__((aligned(64)));
    const Bf16 *weights =
        (const Bf16 *)op->weights + ((size_t)block.matrix * panels + panel) * PANEL * depth;
    Tile tile = {.panel = weights, .depth = depth, .sums = sums[0], .sums_stride = PANEL};
    // Each group of rows fetches its share of the next panel, so memory and arithmetic overlap.
    const char *next_panel = (const char *)(weights + PANEL * depth);
    for (int row = first, fetched = 0; row < end; row += TILE_ROWS) {
        int rows = min_int(TILE_ROWS, end - row);
        tile.operands = (const Operand *)op->input + operand_index(row, 0, depth);
        tile.prefetch = next_panel + fetched * (depth / 2);
        tile.prefetch_bytes = PAIR_BYTES * (row + rows - first) / (end - first) - fetched;
        fetched += tile.prefetch_bytes;
        multiply_tile(&tile, rows);
        for (int r = 0; r < rows; r++) {
            Vec low = vec_load(sums[r]), high = vec_load(sums[r] + LANES);
            if (op->bias) {
                low += vec_load(op->bias + panel * PANEL);
                high += vec_load(op->bias + panel * PANEL + LANES);
            }
            finish(op, row + r, panel, low, high);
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

// Both activations are the gate times a sigmoid. A gated panel holds LANES gates, then their ups.
INLINE void store_gated(const Op *op, int row, int panel, Vec gate, Vec up, Vec sigmoid_of) {
    Vec decay = vec_exp2(vec_min(vec_splat(126), sigmoid_of * -LOG2_E));
    store_operands(op->output, op->output_width, row, panel * LANES, gate / (1 + decay) * up, LANES);
}

INLINE void store_silu(const Op *op, int row, int panel, Vec gate, Vec up) {
    store_gated(op, row, panel, gate, up, gate);
}

INLINE void store_gelu_tanh(const Op *op, int row, int panel, Vec gate, Vec up) {
    store_gated(op, row, panel, gate, up, gate * (1.59576912f + 0.0713548163f * gate * gate));
}

static int plain_panels(const Op *op) { return ceil_div(op->output_width, PANEL); }
static int gated_panels(const Op *op) { return ceil_div(op->output_width, LANES); }
static int count_plain(const Op *op) { return count_tasks(op, plain_panels(op)); }
static int count_gated(const Op *op) { return count_tasks(op, gated_panels(op)); }

static void run_linear(const Op *op, int task, int thread) {
    run_task(op, task, plain_panels(op), store_scaled);
}

static void run_add_linear(const Op *op, int task, int thread) {
    run_task(op, task, plain_panels(op), add_scaled);
}

static void run_silu(const Op *op, int task, int thread) {
    run_task(op, task, gated_panels(op), store_silu);
}

static void run_gelu_tanh(const Op *op, int task, int thread) {
    run_task(op, task, gated_panels(op), store_gelu_tanh);
}

EXPORT const Kernel linear = {count_plain, run_linear};
EXPORT const Kernel add_linear = {count_plain, run_add_linear};
EXPORT const Kernel gated_silu = {count_gated, run_silu};
EXPORT const Kernel gated_gelu_tanh = {count_gated, run_gelu_tanh};
