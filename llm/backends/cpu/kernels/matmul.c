// Activations times a packed matrix, with several ways to finish the sums.
//
// A task is a few panels times one block of rows. It goes along the depth in slices, so that what
// it reads again, a slice of the rows and one of a panel, is as small in a wide model as in any.
#include "activation.h"
#include "coded.h"
#include "matmul_plan.h"

enum { NEAR_BYTES = 3072 };  // How far ahead one row prefetches.
enum { UNPACKED_BYTES = SLICE_DEPTH / SEGMENT * (SCALE_BYTES + PANEL * SEGMENT) };

// Takes the sums of one row and one panel, and writes them to the output.
typedef void Finish(const Matmul *matmul, int row, int panel, Vec low, Vec high);

INLINE const uint8_t *slice_at(const Matrix *matrix, const Task *task, int panel, int depth) {
    const size_t in_stack = (size_t)task->rows.matrix * panel_count(matrix) + panel;
    return panel_at(matrix, in_stack) + bytes_for_depth(matrix, depth);
}

// Chooses what to prefetch at a task's end: as a rule, the weights that this thread reads next.
INLINE const uint8_t *memory_after(const Matmul *matmul, const Plan *plan, int index, int thread) {
    const int tasks = planned_tasks(matmul, plan), threads = matmul->threads;
    const Matrix *matrix = matmul->matrix, *next = matmul->next_matrix;
    if (next && index + 1 == (int64_t)tasks * (thread + 1) / threads)
        return panel_at(next, panel_count(next) * thread / threads);
    const Task task = locate_task(matmul, plan, min_int(index + 1, tasks - 1));
    return slice_at(matrix, &task, task.first_panel, slice_start(matrix, task.first_slice));
}

// One slice of the depth of one panel.
typedef struct {
    const uint8_t *weights;
    int start, depth, bits;
    Prefetch next;  // The part of later weights that one tile prefetches.
} Slice;

// On AMD, software prefetching slows one row of narrow weights: the hardware's own does better.
INLINE bool skips_prefetch(const Matrix *matrix) {
#if defined(__x86_64__)
    return __builtin_cpu_is("amd") && (matrix->coding ? matrix->coding->bits : matrix->bits) < 8;
#else
    return false;
#endif
}

// What to prefetch during a slice. `after` is what follows the task, if this is its last slice.
INLINE Prefetch later_weights(const Matrix *matrix, const Task *task, int panel, const Slice *slice,
                              const uint8_t *after) {
    const char *own = (const char *)slice->weights;
    const int bytes = bytes_for_depth(matrix, slice->depth), end = slice->start + slice->depth;
    if (panel + 1 < task->end_panel)
        return (Prefetch){(const char *)slice_at(matrix, task, panel + 1, slice->start), bytes};
    const uint8_t *next = after ? after : slice_at(matrix, task, task->first_panel, end);
    if (next != slice->weights + bytes) return (Prefetch){(const char *)next, bytes};
    // Slices differ in size, so only a fixed distance leaves no gap between their prefetches.
    const size_t far = bytes_for_depth(matrix, min_int(matrix->inputs, SLICE_DEPTH));
    if (task->rows.end - task->rows.first > 1) return (Prefetch){own + far, bytes};
    // One row needs so little arithmetic that memory is faster read as one stream than two.
    return skips_prefetch(matrix) ? (Prefetch){own, 0} : (Prefetch){own + NEAR_BYTES, bytes};
}

INLINE void multiply_rows(const Matmul *matmul, const Slice *slice, int row, int rows,
                          float *sums) {
    const int width = matmul->input.width;
    if (slice->bits == 16) {
        Tile tile = {
            .operands =
                (const Operand *)matmul->input.data + operand_index(row, slice->start, width),
            .panel = (const Bf16 *)slice->weights,
            .depth = slice->depth,
            .sums = sums,
            .sums_stride = PANEL,
            .prefetch = slice->next.from,
            .prefetch_bytes = ceil_div(slice->next.bytes, slice->depth / 2),
        };
        multiply_tile(&tile, rows);
    } else {
        QuantizedTile tile = {
            .operands = (const QuantizedSegment *)matmul->input.data +
                        segment_index(row, slice->start, width),
            .panel = slice->weights,
            .depth = round_up(slice->depth, SEGMENT),
            .group = widest_group(matmul->matrix->bits),
            .sums = sums,
            .sums_stride = PANEL,
            .prefetch = slice->next,
        };
        multiply_quantized_tile(&tile, rows, slice->bits);
    }
}

INLINE void finish_rows(const Matmul *matmul, int matrix, int panel, int first, int rows,
                        float *sums, Finish finish) {
    if (matmul->adaptation.adapters) expand_rows(&matmul->adaptation, panel, first, rows, sums);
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

INLINE void add_rows(float *restrict totals, const float *restrict sums, int rows) {
    for (int at = 0; at < rows * PANEL; at += LANES)
        vec_store(totals + at, vec_load(totals + at) + vec_load(sums + at));
}

// Adds a tile's sums to its `totals`, which the first slice starts by writing its sums there.
// With `finish`, the results go to the output instead.
INLINE void collect_rows(const Matmul *matmul, int matrix, int panel, int row, int rows,
                         float *sums, float *totals, bool is_first, Finish finish) {
    if (finish) {
        if (!is_first) add_rows(sums, totals, rows);  // Addition commutes, so no bit changes.
        finish_rows(matmul, matrix, panel, row, rows, sums, finish);
    } else if (!is_first) {
        add_rows(totals, sums, rows);
    }
}

// Not inlined, so that other matrices do not pay for its large stack.
static __attribute__((noinline)) void multiply_coded_slice(const Matmul *matmul, RowBlock block,
                                                           int panel, Slice slice, float *totals,
                                                           bool is_first, Finish finish) {
    const Coding *coding = matmul->matrix->coding;
    const bool has_floats = has_float_codes(coding), is_one_row = block.end - block.first == 1;
    const bool stays_packed =
        coding->bits == 4 && coding->kind != TABLE && block.end - block.first <= PACKED_ROWS;
    const bool unpacks = !is_one_row && coding->bits < 8 && !stays_packed;
    const int width = matmul->input.width;
    const int passes = ceil_div(block.end - block.first, CODED_ROWS) + unpacks;
    slice.next.bytes = ceil_div(slice.next.bytes, passes);
    CodedSlice coded;
    open_slice(&coded, coding, slice.weights, slice.depth);
    if (has_floats || !is_one_row) read_headers(&coded, 0, slice.depth);
    if (unpacks) unpack_slice(&coded, slice.next), slice.next.from += slice.next.bytes;
    for (int row = block.first; row < block.end; row += CODED_ROWS, totals += CODED_ROWS * PANEL) {
        const int rows = min_int(CODED_ROWS, block.end - row);
        _Alignas(64) float sums[TILE_ROWS * PANEL];
        float *out = is_first && !finish ? totals : sums;
        if (has_floats) {
            const Operand *in = matmul->input.data;
            in += operand_index(row, slice.start, width);
            multiply_float_tile(&coded, in, rows, out, slice.next);
        } else {
            const CodedOperands *in = matmul->input.data;
            in += coded_operands_index(row, slice.start, width);
            is_one_row ? multiply_coded_row(&coded, in, out, slice.next)
                       : multiply_coded_tile(&coded, in, rows, out, slice.next);
        }
        slice.next.from += slice.next.bytes;
        collect_rows(matmul, block.matrix, panel, row, rows, sums, totals, is_first, finish);
    }
}

// Takes a task's rows through one slice.
INLINE void multiply_slice(const Matmul *matmul, RowBlock block, int panel, Slice slice,
                           float *totals, bool is_first, Finish finish) {
    if (matmul->matrix->coding)
        return multiply_coded_slice(matmul, block, panel, slice, totals, is_first, finish);
    const int tile_rows = slice.bits == 16 ? TILE_ROWS : QUANTIZED_ROWS;
    // With more rows, 4-bit weights are looked up once for all the tiles.
    const bool unpacks = slice.bits == 4 && block.end - block.first > PACKED_ROWS;
    const int passes = ceil_div(block.end - block.first, tile_rows) + unpacks;
    slice.next.bytes = ceil_div(slice.next.bytes, passes);
    _Alignas(64) uint8_t unpacked[UNPACKED_BYTES];
    if (unpacks) {
        unpack_groups(slice.weights, round_up(slice.depth, SEGMENT), unpacked, slice.next);
        slice.weights = unpacked, slice.bits = 8, slice.next.from += slice.next.bytes;
    }
    for (int row = block.first; row < block.end; row += tile_rows, totals += tile_rows * PANEL) {
        const int rows = min_int(tile_rows, block.end - row);
        _Alignas(64) float sums[TILE_ROWS * PANEL];
        // The output of many rows has left the L2 cache since it was last used.
        for (int at = 0; finish && block.end - block.first > FEWEST_CHOSEN_ROWS && at < rows; at++)
            prefetch_columns(&matmul->output, row + at, panel * PANEL, PANEL);
        if (finish && matmul->adaptation.adapters && block.end - block.first <= FEWEST_CHOSEN_ROWS)
            prefetch_expansion(&matmul->adaptation, panel, row, rows);
        multiply_rows(matmul, &slice, row, rows, is_first && !finish ? totals : sums);
        slice.next.from += slice.next.bytes;
        collect_rows(matmul, block.matrix, panel, row, rows, sums, totals, is_first, finish);
    }
}

// In a split plan, the task that ends last adds up its panel's slices.
INLINE void finish_if_last(const Matmul *matmul, int panel, int rows, Finish finish) {
    const int slices = slice_count(matmul->matrix);
    if (__atomic_add_fetch(matmul->slices_done + panel, 1, __ATOMIC_ACQ_REL) < slices) return;
    matmul->slices_done[panel] = 0;
    float *totals = matmul->partials + partial_floats(rows) * panel * slices;
    for (int slice = 1; slice < slices; slice++)
        add_rows(totals, totals + partial_floats(rows) * slice, rows);
    finish_rows(matmul, 0, panel, 0, rows, totals, finish);
}

INLINE void run_task(const Matmul *given, int index, int thread, Finish finish) {
    // Copies, which stores cannot alias.
    const Matmul own = *given, *matmul = &own;
    const Matrix own_matrix = *own.matrix, *matrix = &own_matrix;
    const Plan plan = plan_tasks(matmul);
    const Task task = locate_task(matmul, &plan, index);
    const int rows = task.rows.end - task.rows.first, panels = task.end_panel - task.first_panel;
    const uint8_t *after = memory_after(matmul, &plan, index, thread);
    const size_t floats = task.end_slice - task.first_slice > 1 ? partial_floats(rows) : 0;
    _Alignas(64) float waiting[panels * floats + 1];
    float *totals = plan.is_split ? matmul->partials + partial_floats(rows) * index : waiting;
    for (int at = task.first_slice; at < task.end_slice; at++) {
        const int start = slice_start(matrix, at), depth = slice_start(matrix, at + 1) - start;
        const bool is_first = at == task.first_slice, is_last = at + 1 == task.end_slice;
        for (int panel = task.first_panel; panel < task.end_panel; panel++) {
            Slice slice = {slice_at(matrix, &task, panel, start), start, depth, matrix->bits};
            slice.next = later_weights(matrix, &task, panel, &slice, is_last ? after : NULL);
            float *own_totals = totals + (panel - task.first_panel) * floats;
            if (is_last && !plan.is_split)
                multiply_slice(matmul, task.rows, panel, slice, own_totals, is_first, finish);
            else
                multiply_slice(matmul, task.rows, panel, slice, own_totals, is_first, NULL);
        }
    }
    if (plan.is_split) finish_if_last(matmul, task.first_panel, rows, finish);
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
