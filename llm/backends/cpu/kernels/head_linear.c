// Multiplies each head by its own bf16 matrix. A task is one head of one tile of rows.
#include "activation.h"
#include "matrix.h"

STRUCT(HeadLinear,
    Activation input, output;
    const Matrix *stack;
    int32_t heads;
    int32_t passed;  // Each head's first columns, which are copied unchanged.
);

static int count_tiles(const HeadLinear *linear) {
    return ceil_div(*linear->input.count, TILE_ROWS);
}
static int count_tasks(const HeadLinear *linear) { return linear->heads * count_tiles(linear); }

static void run_head_linear(const HeadLinear *linear, int task, int thread) {
    const Matrix *stack = linear->stack;
    const int head = task / count_tiles(linear), first = task % count_tiles(linear) * TILE_ROWS;
    const int rows = min_int(TILE_ROWS, *linear->input.count - first), passed = linear->passed;
    const int in_column = head * (passed + stack->inputs);
    const int out_column = head * (passed + stack->outputs);
    Operand operands[TILE_ROWS * MAX_HEAD_DIM] __attribute__((aligned(64)));
    for (int row = 0; row < rows; row++) {
        read_columns(&linear->input, first + row, in_column, passed,
                     float_row(&linear->output, first + row) + out_column);
        for (int at = 0, left = stack->inputs; left > 0; at += LANES, left -= LANES) {
            const Vec values =
                load_columns(&linear->input, first + row, in_column + passed + at, left);
            store_operands(operands, stack->inputs, row, at, values, LANES);
        }
    }
    float sums[TILE_ROWS][PANEL] __attribute__((aligned(64)));
    Tile tile = {
        .operands = operands,
        .depth = stack->inputs,
        .sums = sums[0],
        .sums_stride = PANEL,
        .prefetch_bytes = PAIR_BYTES,
    };
    for (int at = 0; at < stack->outputs; at += PANEL) {
        const size_t panel = (size_t)head * panel_count(stack) + at / PANEL;
        tile.panel = (const Bf16 *)panel_at(stack, panel);
        tile.prefetch = panel_at(stack, panel + 1);
        multiply_tile(&tile, rows);
        for (int row = 0; row < rows; row++)
            memcpy(float_row(&linear->output, first + row) + out_column + passed + at, sums[row],
                   min_int(PANEL, stack->outputs - at) * sizeof(float));
    }
}

KERNEL(head_linear, HeadLinear, count_tasks, run_head_linear);
