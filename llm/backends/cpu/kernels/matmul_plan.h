// A matmul's arguments, and how its work is cut into tasks.
//
// The depth is cut into slices at places that depend on the depth alone. Each slice is summed from
// zero, and the slices are added in order. So one task may do all of a panel's slices, or each may
// have a task of its own, with the same bits.
#pragma once

#include "lora.h"
#include "matrix.h"
#include "nonlinear.h"

// The weights are read once for each block of rows, and the rows once for each set of panels.
enum { BLOCK_TILES = (512 + TILE_ROWS - 1) / TILE_ROWS, TASK_PANELS = 8 };
// With this many tasks each, threads that run late leave some for the others to take.
enum { TASKS_FOR_EACH_THREAD = 8 };
// More blocks, or shorter ones, would read the weights too often for their arithmetic.
enum { MOST_CHOSEN_BLOCKS = 4, FEWEST_CHOSEN_ROWS = 64 };
// With this many panels for each thread, shares of whole panels are always even within a tenth.
enum { SPLIT_PANELS_FOR_EACH_THREAD = 9 };

STRUCT(Matmul,
    Activation input, output;  // For a quantized matrix, the input is what `quantize` wrote.
    const Matrix *matrix;
    const Matrix *next_matrix;  // What the next matmul reads, to prefetch; NULL if unknown.
    int32_t threads;
    float scale, soft_cap;
    Nonlinearity function;
    Adaptation adaptation;  // All zero in a model without adapters.
    // Where a panel's slices have a task each: their sums, and how many of them are done.
    float *partials;  // [panel][slice][row][PANEL]
    int64_t partials_bytes;
    int32_t *slices_done;  // [SPLIT_PANELS_FOR_EACH_THREAD * threads], all zero between calls.
);

// How a call is cut into tasks. A task is one block of rows times one set of neighbouring panels.
// A run is the sets of one thread's share. Tasks go run by run, and inside a run block by block,
// so a thread keeps to the same weights for any rows.
typedef struct {
    int blocks, block_rows, panels, sets, sets_in_run;
    bool is_split;  // Then there is one block, a set is one panel, and each slice has a task.
} Plan;

typedef struct {
    RowBlock rows;
    int first_panel, end_panel, first_slice, end_slice;
} Task;

// The floats that one slice of one panel leaves in `partials`.
INLINE size_t partial_floats(int rows) { return round_up(rows, TILE_ROWS) * PANEL; }

// Few rows make one block, so whole panels may leave over a tenth of the threads idle.
INLINE bool should_split(const Matmul *matmul, int rows, int panels) {
    const int threads = matmul->threads, slices = slice_count(matmul->matrix);
    const size_t bytes = partial_floats(rows) * panels * slices * sizeof(float);
    return threads > FEW_THREADS && slices > 1 && rows <= FEWEST_CHOSEN_ROWS &&
           panels <= SPLIT_PANELS_FOR_EACH_THREAD * threads &&
           10 * panels < 9 * round_up(panels, threads) && bytes <= (size_t)matmul->partials_bytes;
}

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
    if (should_split(matmul, count, panels))
        return (Plan){count > 0, count, panels, panels, panels, .is_split = true};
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

INLINE int planned_tasks(const Matmul *matmul, const Plan *plan) {
    return plan->blocks * plan->sets * (plan->is_split ? slice_count(matmul->matrix) : 1);
}

static inline int count_tasks(const Matmul *matmul) {
    const Plan plan = plan_tasks(matmul);
    return planned_tasks(matmul, &plan);
}

INLINE Task locate_task(const Matmul *matmul, const Plan *plan, int index) {
    const int slices = slice_count(matmul->matrix);
    if (plan->is_split) {
        const int panel = index / slices, slice = index % slices;
        return (Task){{.end = plan->block_rows}, panel, panel + 1, slice, slice + 1};
    }
    // Decoding's tasks are so short that the divisions below would show.
    if (plan->blocks == 1 && plan->sets == plan->panels && !matmul->input.blocks)
        return (Task){{.end = *matmul->input.count}, index, index + 1, 0, slices};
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
        .end_slice = slices,
    };
}
