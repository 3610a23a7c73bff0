// Activations times a packed matrix, with several ways to finish the sums.
// A task is one panel times one block of rows.
#include "activation.h"
#include "matrix.h"
#include "nonlinear.h"

// A block of rows stays in the L2 cache while the panels stream past it.
enum { BLOCK_BYTES = 256 << 10, MIN_BLOCK_TILES = 4 };
enum { NEAR_PREFETCH_BYTES = 2048 };

STRUCT(Matmul,
    Activation input, output;  // For a quantized matrix, the input is what `quantize` wrote.
    const Matrix *matrix;
    const Matrix *next_matrix;  // What the next matmul reads, to prefetch; NULL if unknown.
    int32_t threads;
    float scale, soft_cap;
    Nonlinearity function;
);

// Takes the sums of one row and one panel, and writes them to the output.
typedef void Finish(const Matmul *matmul, int row, int panel, Vec low, Vec high);

static int block_rows(const Matmul *matmul) {
    const int value_bytes = matmul->matrix->bits == 16 ? sizeof(Operand) : sizeof(QuantizedValue);
    const int tile_bytes = TILE_ROWS * matmul->input.width * value_bytes;
    return even_block_rows(*matmul->input.count,
                           max_int(MIN_BLOCK_TILES, BLOCK_BYTES / tile_bytes));
}

static int count_blocks(const Matmul *matmul) {
    const int count = *matmul->input.count;
    return matmul->input.blocks ? count : ceil_div(count, block_rows(matmul));
}

static int count_tasks(const Matmul *matmul) {
    return count_blocks(matmul) * panel_count(matmul->matrix);
}

static RowBlock row_block(const Matmul *matmul, int index) {
    if (matmul->input.blocks) return matmul->input.blocks[index];
    const int rows = block_rows(matmul);
    return (RowBlock){.first = index * rows,
                      .end = min_int((index + 1) * rows, *matmul->input.count)};
}

// Chooses what to prefetch during a task: as a rule, the panel that this thread multiplies next.
static const uint8_t *memory_ahead(const Matmul *matmul, int task, int thread, RowBlock block,
                                   const uint8_t *panel) {
    const Matrix *matrix = matmul->matrix, *next = matmul->next_matrix;
    const int threads = matmul->threads, panels = panel_count(matrix);
    if (next && task + 1 == (int64_t)count_tasks(matmul) * (thread + 1) / threads)
        return panel_at(next, panel_count(next) * thread / threads);
    // One row needs so little arithmetic that memory is faster read as one stream than as two.
    if (block.end - block.first == 1 && matrix->bits > 4) return panel + NEAR_PREFETCH_BYTES;
    if ((task + 1) % panels) return panel + panel_bytes(matrix->inputs, matrix->bits);
    const int next_block = (task + 1) / panels;
    const bool has_expert = matmul->input.blocks && next_block < count_blocks(matmul);
    return panel_at(matrix,
                    has_expert ? (size_t)matmul->input.blocks[next_block].matrix * panels : 0);
}

// While multiplying, prefetches a slice of `next`, so that all of it is cached when the block ends.
INLINE void multiply_rows(const Matmul *matmul, const uint8_t *panel, const uint8_t *next,
                          RowBlock block, int row, int rows, float *sums) {
    const int depth = matmul->input.width, bits = matmul->matrix->bits;
    const int steps = bits == 16 ? depth / 2 : ceil_div(depth, GROUP);
    const int step_bytes = bits == 16 ? PAIR_BYTES : group_bytes(bits);
    const int from = step_bytes * (row - block.first) / (block.end - block.first);
    const int to = step_bytes * (row + rows - block.first) / (block.end - block.first);
    if (bits == 16) {
        Tile tile = {
            .operands = (const Operand *)matmul->input.data + operand_index(row, 0, depth),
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
            .operands =
                (const QuantizedActivation *)matmul->input.data + group_index(row, 0, depth),
            .panel = panel,
            .groups = steps,
            .sums = sums,
            .prefetch = next + from * steps,
            .prefetch_bytes = to - from,
        };
        multiply_quantized_tile(&tile, rows, bits);
    }
}

INLINE void run_task(const Matmul *matmul, int task, int thread, Finish finish) {
    const Matrix *matrix = matmul->matrix;
    const int panels = panel_count(matrix), index = task % panels;
    const RowBlock block = row_block(matmul, task / panels);
    const size_t in_stack = (size_t)block.matrix * panels + index;
    const uint8_t *panel = panel_at(matrix, in_stack);
    const uint8_t *next = memory_ahead(matmul, task, thread, block, panel);
    const float *bias = matrix->bias ? matrix->bias + in_stack * PANEL : NULL;
    float sums[TILE_ROWS][PANEL] __attribute__((aligned(64)));
    const int tile_rows = matrix->bits == 16 ? TILE_ROWS : QUANTIZED_ROWS;
    for (int row = block.first; row < block.end; row += tile_rows) {
        int rows = min_int(tile_rows, block.end - row);
        multiply_rows(matmul, panel, next, block, row, rows, sums[0]);
        for (int r = 0; r < rows; r++) {
            Vec low = vec_load(sums[r]), high = vec_load(sums[r] + LANES);
            if (bias) {
                low += vec_load(bias);
                high += vec_load(bias + LANES);
            }
            finish(matmul, row + r, index, low, high);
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
