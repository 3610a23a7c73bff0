// Activations times a packed matrix, with several ways to finish the sums.
//
// A task is a few panels times one block of rows. It goes along the depth in slices, so that a
// slice of the rows stays in the L2 cache and one of a panel in L1, however wide the model is.
// Sums wait in memory between slices, which changes no bit of them.
#include "activation.h"
#include "matmul_plan.h"

enum { SLICE_DEPTH = 640, NEAR_PREFETCH_BYTES = 2048 };

// Takes the sums of one row and one panel, and writes them to the output.
typedef void Finish(const Matmul *matmul, int row, int panel, Vec low, Vec high);

INLINE const uint8_t *slice_at(const Matrix *matrix, const Task *task, int panel, int depth) {
    const size_t in_stack = (size_t)task->rows.matrix * panel_count(matrix) + panel;
    return panel_at(matrix, in_stack) + panel_bytes(depth, matrix->bits);
}

// Chooses what to prefetch at a task's end: as a rule, the panel that this thread multiplies next.
INLINE const uint8_t *memory_after(const Matmul *matmul, const Plan *plan, int index, int thread) {
    const int tasks = plan->blocks * plan->sets, threads = matmul->threads;
    const Matrix *next = matmul->next_matrix;
    if (next && index + 1 == (int64_t)tasks * (thread + 1) / threads)
        return panel_at(next, panel_count(next) * thread / threads);
    const Task task = locate_task(matmul, plan, min_int(index + 1, tasks - 1));
    return slice_at(matmul->matrix, &task, task.first_panel, 0);
}

// One slice of the depth of one panel.
typedef struct {
    const uint8_t *weights;
    const uint8_t *next;  // Each tile prefetches a part of it.
    int start, depth, bits;
} Slice;

INLINE void multiply_rows(const Matmul *matmul, const Slice *slice, RowBlock block, int row,
                          int rows, float *sums) {
    const int width = matmul->input.width, bits = slice->bits;
    const int steps = bits == 16 ? slice->depth / 2 : ceil_div(slice->depth, GROUP);
    const int step_bytes = bits == 16 ? PAIR_BYTES : group_bytes(matmul->matrix->bits);
    const int from = step_bytes * (row - block.first) / (block.end - block.first);
    const int to = step_bytes * (row + rows - block.first) / (block.end - block.first);
    if (bits == 16) {
        Tile tile = {
            .operands =
                (const Operand *)matmul->input.data + operand_index(row, slice->start, width),
            .panel = (const Bf16 *)slice->weights,
            .depth = slice->depth,
            .sums = sums,
            .sums_stride = PANEL,
            .add_to_sums = slice->start > 0,
            .prefetch = slice->next + from * steps,
            .prefetch_bytes = to - from,
        };
        multiply_tile(&tile, rows);
    } else {
        QuantizedTile tile = {
            .operands = (const QuantizedGroup *)matmul->input.data +
                        group_index(row, slice->start / GROUP, width),
            .panel = slice->weights,
            .groups = steps,
            .sums = sums,
            .sums_stride = PANEL,
            .add_to_sums = slice->start > 0,
            .prefetch = slice->next + from * steps,
            .prefetch_bytes = to - from,
        };
        multiply_quantized_tile(&tile, rows, bits);
    }
}

INLINE void finish_rows(const Matmul *matmul, int matrix, int panel, int first, int rows,
                        const float *sums, Finish finish) {
    const float *bias = matmul->matrix->bias;
    if (bias) bias += ((size_t)matrix * panel_count(matmul->matrix) + panel) * PANEL;
    for (int row = 0; row < rows; row++, sums += PANEL) {
        Vec low = vec_load(sums), high = vec_load(sums + LANES);
        if (bias) {
            low += vec_load(bias);
            high += vec_load(bias + LANES);
        }
        finish(matmul, first + row, panel, low, high);
    }
}

INLINE void run_task(const Matmul *given, int index, int thread, Finish finish) {
    const Matmul own = *given, *matmul = &own;  // A copy, which stores cannot alias.
    const Matrix *matrix = matmul->matrix;
    const Plan plan = plan_tasks(matmul);
    const Task task = locate_task(matmul, &plan, index);
    const RowBlock block = task.rows;
    const int width = matmul->input.width, count = block.end - block.first;
    const int tile_rows = matrix->bits == 16 ? TILE_ROWS : QUANTIZED_ROWS;
    // With more rows, 4-bit weights are looked up once for all the tiles.
    const bool unpacks = matrix->bits == 4 && count > PACKED_ROWS;
    uint8_t unpacked[SLICE_DEPTH / GROUP * (SCALE_BYTES + PANEL * GROUP)]
        __attribute__((aligned(64)));
    const int slices = count <= TILE_ROWS && !unpacks ? 1 : ceil_div(width, SLICE_DEPTH);
    const int depth = round_up(ceil_div(width, slices), GROUP);
    const uint8_t *after = memory_after(matmul, &plan, index, thread);
    // With one slice, no sums wait, and the same few lines serve every tile.
    const int waiting = slices > 1 ? round_up(count, TILE_ROWS) : 0;
    float all_sums[(task.end_panel - task.first_panel) * waiting + TILE_ROWS][PANEL]
        __attribute__((aligned(64)));
    for (int start = 0; start < width; start += depth)
        for (int panel = task.first_panel; panel < task.end_panel; panel++) {
            const bool is_last = start + depth >= width;
            Slice slice = {slice_at(matrix, &task, panel, start), after, start,
                           min_int(depth, width - start), matrix->bits};
            // One row needs so little arithmetic that memory is faster read as one stream than two.
            if (count == 1 && matrix->bits > 4 && after == slice_at(matrix, &task, panel + 1, 0))
                slice.next = slice.weights + NEAR_PREFETCH_BYTES;
            else if (panel + 1 < task.end_panel)
                slice.next = slice_at(matrix, &task, panel + 1, start);
            else if (!is_last)
                slice.next = slice_at(matrix, &task, task.first_panel, start + depth);
            if (unpacks) {
                unpack_groups(slice.weights, ceil_div(slice.depth, GROUP), unpacked, slice.next);
                slice.weights = unpacked, slice.bits = 8;
            }
            for (int row = block.first; row < block.end; row += tile_rows) {
                const int rows = min_int(tile_rows, block.end - row);
                const int at = (panel - task.first_panel) * waiting + row - block.first;
                float *sums = all_sums[waiting ? at : 0];
                multiply_rows(matmul, &slice, block, row, rows, sums);
                if (is_last) finish_rows(matmul, block.matrix, panel, row, rows, sums, finish);
            }
        }
}

INLINE void store_floats(const Matmul *matmul, int row, int panel, Vec low, Vec high) {
    float *out = float_row(&matmul->output, row) + panel * PANEL;
    vec_store(out, low);
    vec_store(out + LANES, high);
}

INLINE void store_scaled(const Matmul *matmul, int row, int panel, Vec low, Vec high) {
    store_floats(matmul, row, panel, low * matmul->scale, high * matmul->scale);
}

INLINE void add_scaled(const Matmul *matmul, int row, int panel, Vec low, Vec high) {
    const float *out = float_row(&matmul->output, row) + panel * PANEL;
    const Vec scale = vec_splat(matmul->scale);
    store_floats(matmul, row, panel, vec_fma(low, scale, vec_load(out)),
                 vec_fma(high, scale, vec_load(out + LANES)));
}

INLINE void store_capped(const Matmul *matmul, int row, int panel, Vec low, Vec high) {
    const float cap = matmul->soft_cap, scale = matmul->scale / cap;
    store_floats(matmul, row, panel, vec_tanh(low * scale) * cap, vec_tanh(high * scale) * cap);
}

INLINE void store_activated(const Matmul *matmul, int row, int panel, Vec low, Vec high) {
    Operand *out =
        (Operand *)matmul->output.data + operand_index(row, panel * PANEL, matmul->output.width);
    vec_store_operand_pair(out, activate(&matmul->function, low),
                           activate(&matmul->function, high));
}

INLINE void store_gated(const Matmul *matmul, int row, int panel, Vec gates, Vec ups) {
    Operand *out =
        (Operand *)matmul->output.data + operand_index(row, panel * LANES, matmul->output.width);
    vec_store_operands(out, activate_gated(&matmul->function, gates, ups));
}

#define MATMUL(name, finish)                                            \
    static void run_##name(const Matmul *matmul, int task, int thread) { \
        run_task(matmul, task, thread, finish);                         \
    }                                                                   \
    KERNEL(name, Matmul, count_tasks, run_##name)

MATMUL(linear, store_scaled);
MATMUL(add_linear, add_scaled);
MATMUL(capped_linear, store_capped);
MATMUL(activated_linear, store_activated);
MATMUL(gated_linear, store_gated);
