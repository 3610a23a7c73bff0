// The kernels for LoRA adapters; see lora.h.
#include "lora.h"

// This many rows of one adapter share each load of its A, and of its B.
enum { SHRINK_ROWS = TILE_ROWS < 8 ? TILE_ROWS : 8, EXPAND_ROWS = 4 };
// With fewer blocks than threads, a block's ranks are shared among up to this many tasks.
enum { MOST_TASKS_FOR_A_BLOCK = 8 };
enum { DOWN_PREFETCH_BYTES = 6144 };

// The rows that have an adapter, sorted by it and cut into blocks of at most SHRINK_ROWS.
STRUCT(AdapterRows,
    const LowRank **adapters;  // By row, unsorted.
    int32_t *sorted;
    int32_t *block_starts;  // Into `sorted`. One more entry ends the last block.
    int32_t *block_count;
);

STRUCT(SortByAdapter,
    const Step *step;
    const LowRank **slot_adapters;
    AdapterRows rows;
    int32_t has_only_logit_rows;
);

static int count_one(const SortByAdapter *sort) { return 1; }

static void run_sort(const SortByAdapter *sort, int task, int thread) {
    const Chunk *chunks = sort->step->chunks;
    const AdapterRows *rows = &sort->rows;
    const int count = sort->step->chunk_count;
    int firsts[count + 1];
    const LowRank *unsorted[count + 1];
    firsts[0] = 0;
    for (int c = 0; c < count; c++) {
        const int length = sort->has_only_logit_rows ? chunks[c].logits : chunks[c].length;
        firsts[c + 1] = firsts[c] + length;
        unsorted[c] = sort->slot_adapters[chunks[c].slot];
        for (int row = firsts[c]; row < firsts[c + 1]; row++) rows->adapters[row] = unsorted[c];
    }
    int placed = 0, blocks = 0;
    for (int leader = 0; leader < count; leader++) {
        const LowRank *adapter = unsorted[leader];
        const int start = placed;
        for (int c = leader; adapter && c < count; c++) {
            if (unsorted[c] != adapter) continue;
            unsorted[c] = NULL;
            for (int row = firsts[c]; row < firsts[c + 1]; row++) rows->sorted[placed++] = row;
        }
        for (int at = start; at < placed; at += SHRINK_ROWS) rows->block_starts[blocks++] = at;
    }
    rows->block_starts[blocks] = placed;
    *rows->block_count = blocks;
}

KERNEL(sort_by_adapter, SortByAdapter, count_one, run_sort);

STRUCT(Shrink, Activation input; AdapterRows rows; Adaptation adaptation; int32_t threads;);

INLINE const LowRank *update_for_block(const Shrink *shrink, int block) {
    const AdapterRows *rows = &shrink->rows;
    return rows->adapters[rows->sorted[rows->block_starts[block]]] + shrink->adaptation.matrix;
}

INLINE int tasks_for_a_block(const Shrink *shrink) {
    return min_int(MOST_TASKS_FOR_A_BLOCK, ceil_div(shrink->threads, *shrink->rows.block_count));
}

// No thread is woken unless one of the step's adapters changes this matrix.
static int count_shrink_tasks(const Shrink *shrink) {
    const int blocks = *shrink->rows.block_count;
    for (int block = 0; block < blocks; block++)
        if (update_for_block(shrink, block)->rank) return blocks * tasks_for_a_block(shrink);
    return 0;
}

INLINE void add_pair(Vec *sums, const Bf16 *weights, const Operand *const *inputs, size_t at,
                     const int count) {
    __builtin_prefetch((const char *)weights + DOWN_PREFETCH_BYTES, 0, INTO_L2);
    UNROLLED for (int part = 0; part < PARTS; part++) {
        const Vec own = load_weights(weights, part);
        UNROLLED for (int row = 0; row < count; row++)
            sums[row] = add_products(sums[row], own, broadcast_operands(inputs[row] + at, part));
    }
}

// Computes LANES ranks. Pairs take turns between two sums, so that one row need not wait for each.
INLINE void shrink_rows(const Shrink *shrink, const Bf16 *down, int rank, const int32_t *rows,
                        const int count) {
    const int width = shrink->input.width;
    const Bf16 *weights = down + (size_t)rank * width;
    const Operand *inputs[SHRINK_ROWS];
    UNROLLED for (int row = 0; row < count; row++)
        inputs[row] = (const Operand *)shrink->input.data + operand_index(rows[row], 0, width);
    Vec even[SHRINK_ROWS] = {0}, odd[SHRINK_ROWS] = {0};
    for (int strip = 0; strip < width; strip += STRIP) {
        size_t at = (size_t)strip * TILE_ROWS;
        const size_t end = at + min_int(STRIP, width - strip);
        ROLLED for (; at + 2 < end; at += 4, weights += 4 * LANES) {
            add_pair(even, weights, inputs, at, count);
            add_pair(odd, weights + 2 * LANES, inputs, at + 2, count);
        }
        if (at < end) add_pair(even, weights, inputs, at, count);
    }
    Operand *shrunk = (Operand *)shrink->adaptation.shrunk + rank;
    const size_t stride = shrink->adaptation.stride;
    UNROLLED for (int row = 0; row < count; row++)
        vec_store_operands(shrunk + rows[row] * stride, even[row] + odd[row]);
}

static void run_shrink(const Shrink *shrink, int task, int thread) {
    const int shares = tasks_for_a_block(shrink), block = task / shares, share = task % shares;
    const LowRank *update = update_for_block(shrink, block);
    const int32_t *starts = shrink->rows.block_starts + block;
    const int vectors = update->rank / LANES;
    for (int at = vectors * share / shares; at < vectors * (share + 1) / shares; at++) {
#define SHRINK(count) \
    shrink_rows(shrink, update->down, at * LANES, shrink->rows.sorted + starts[0], count)
        WITH_CONSTANT_ROWS(starts[1] - starts[0], SHRINK_ROWS, SHRINK)
    }
}

KERNEL(shrink, Shrink, count_shrink_tasks, run_shrink);

// `count` is a constant in each copy, so that the sums stay in registers.
INLINE void expand(const LowRank *update, int panel, const Operand *shrunk, size_t stride,
                   float *sums, const int count) {
    const int band = update->band;
    const Bf16 *weights = update->up + (size_t)panel * band * PANEL;
    const Operand *halves[2] = {shrunk + update->band_starts[2 * panel],
                                shrunk + update->band_starts[2 * panel + 1]};
    Vec totals[EXPAND_ROWS][2];
    UNROLLED for (int at = 0; at < 2 * count; at++)
        totals[at / 2][at % 2] = vec_load(sums + at * LANES);
    ROLLED for (int rank = 0; rank < band; rank += 2, weights += 2 * PANEL) {
        prefetch_two_vectors((const char *)(weights + band * PANEL));  // Of the next panel.
        UNROLLED for (int part = 0; part < PARTS; part++)
            UNROLLED for (int half = 0; half < 2; half++) {
                const Vec own = load_weights(weights + half * PANEL, part);
                UNROLLED for (int row = 0; row < count; row++) {
                    const Vec pair = broadcast_operands(halves[half] + row * stride + rank, part);
                    totals[row][half] = add_products(totals[row][half], own, pair);
                }
            }
    }
    const float *gains = update->gains;
    UNROLLED for (int at = 0; at < 2 * count; at++) {
        Vec total = totals[at / 2][at % 2];
        if (gains) total *= vec_load(gains + panel * PANEL + at % 2 * LANES);
        vec_store(sums + at * LANES, total);
    }
}

void prefetch_expansion(const Adaptation *adaptation, int panel, int first, int rows) {
    for (int row = first; row < first + rows; row++) {
        if (!adaptation->adapters[row]) continue;
        const LowRank *update = adaptation->adapters[row] + adaptation->matrix;
        if (!update->rank) continue;
        const Operand *shrunk = (const Operand *)adaptation->shrunk + row * adaptation->stride;
        prefetch_range((const char *)shrunk, update->rank * sizeof(Operand));
        __builtin_prefetch(update->band_starts + 2 * panel);
        prefetch_two_vectors((const char *)(update->up + (size_t)panel * update->band * PANEL));
    }
}

void expand_rows(const Adaptation *adaptation, int panel, int first, int rows, float *sums) {
    const LowRank *const *adapters = adaptation->adapters + first;
    const size_t stride = adaptation->stride;
    for (int row = 0, run; row < rows; row += run) {
        const int most = min_int(EXPAND_ROWS, rows - row);
        for (run = 1; run < most && adapters[row + run] == adapters[row];) run++;
        if (!adapters[row]) continue;
        const LowRank *update = adapters[row] + adaptation->matrix;
        if (!update->rank) continue;
        const Operand *shrunk = (const Operand *)adaptation->shrunk + (first + row) * stride;
#define EXPAND(count) expand(update, panel, shrunk, stride, sums + row * PANEL, count)
        WITH_CONSTANT_ROWS(run, EXPAND_ROWS, EXPAND)
    }
}
