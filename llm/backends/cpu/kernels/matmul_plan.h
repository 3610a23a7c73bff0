// A matmul's arguments, and how its work is cut into tasks.
#pragma once

#include "matrix.h"
#include "nonlinear.h"

// The weights are read once for each block of rows.
enum { BLOCK_TILES = (512 + TILE_ROWS - 1) / TILE_ROWS, TASK_PANELS = 8 };
enum { TASKS_FOR_EACH_THREAD = 8, MOST_CHOSEN_BLOCKS = 4, FEWEST_CHOSEN_ROWS = 64 };

STRUCT(Matmul,
    Activation input, output;  // For a quantized matrix, the input is what `quantize` wrote.
    const Matrix *matrix;
    const Matrix *next_matrix;  // What the next matmul reads, to prefetch; NULL if unknown.
    int32_t threads;
    float scale, soft_cap;
    Nonlinearity function;
);

// How a call is cut into tasks. The panels are cut into sets, and the sets into runs. Tasks go run
// by run, and inside a run block by block, so a thread keeps to the same weights for any rows.
typedef struct {
    int blocks, block_rows, panels, sets, sets_in_run;
} Plan;

typedef struct {
    RowBlock rows;
    int first_panel, end_panel;
} Task;

// The most rows that a thread multiplies by a panel, when each task has one panel.
INLINE int longest_share(const Plan *plan, int threads) {
    return ceil_div(plan->blocks * plan->panels, threads) * plan->block_rows;
}

// With few panels for each thread, another number of blocks may leave fewer threads idle: 128
// panels go evenly into 96 or 192 threads in three blocks, but not in four. No other panel reuses
// a task's rows, so they need not fit the cache.
static inline Plan with_even_shares(Plan best, int count, int threads) {
    const int most = min_int(MOST_CHOSEN_BLOCKS, count / FEWEST_CHOSEN_ROWS);
    for (int blocks = max_int(1, best.blocks - 1); blocks <= most; blocks++) {
        Plan plan = best;
        plan.block_rows = round_up(ceil_div(count, blocks), TILE_ROWS);
        plan.blocks = ceil_div(count, plan.block_rows);
        // A small gain would not pay for reading the weights once more.
        if (16 * longest_share(&plan, threads) <= 15 * longest_share(&best, threads)) best = plan;
    }
    return best;
}

INLINE Plan plan_tasks(const Matmul *matmul) {
    const int count = *matmul->input.count, panels = panel_count(matmul->matrix);
    if (matmul->input.blocks) return (Plan){count, 0, panels, panels, panels};
    if (count <= TILE_ROWS) return (Plan){count > 0, TILE_ROWS, panels, panels, panels};
    const int block_rows = even_block_rows(count, BLOCK_TILES);
    const int blocks = ceil_div(count, block_rows), threads = matmul->threads;
    const int for_each_thread =
        max_int(ceil_div(panels, TASK_PANELS * threads), ceil_div(TASKS_FOR_EACH_THREAD, blocks));
    const int sets = for_each_thread * threads;
    const Plan by_panel = {blocks, block_rows, panels, panels, 1};
    // Sets of one or two panels would save little, and leave the shares uneven.
    if (threads > FEW_THREADS && 2 * sets > panels)
        return with_even_shares(by_panel, count, threads);
    return sets > panels ? by_panel : (Plan){blocks, block_rows, panels, sets, for_each_thread};
}

static inline int count_tasks(const Matmul *matmul) {
    const Plan plan = plan_tasks(matmul);
    return plan.blocks * plan.sets;
}

INLINE Task locate_task(const Matmul *matmul, const Plan *plan, int index) {
    const int run = index / (plan->blocks * plan->sets_in_run);
    const int block = index / plan->sets_in_run % plan->blocks;
    const int64_t set = run * plan->sets_in_run + index % plan->sets_in_run;
    const int first = block * plan->block_rows;
    const RowBlock own = {.first = first,
                          .end = min_int(first + plan->block_rows, *matmul->input.count)};
    return (Task){
        .rows = matmul->input.blocks ? matmul->input.blocks[block] : own,
        .first_panel = set * plan->panels / plan->sets,
        .end_panel = (set + 1) * plan->panels / plan->sets,
    };
}
