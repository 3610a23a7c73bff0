// Turns each chunk's rows into one. A task is one chunk.
#include "activation.h"

// In the order of `PoolingMode` in weights/pooling_config.py.
enum { FIRST_ROW, MEAN, LARGEST, LAST_ROW };

STRUCT(Pool, const Step *step; Activation input, output; int32_t mode;);

static int count_chunks(const Pool *pool) { return pool->step->chunk_count; }

static void run_pool(const Pool *arguments, int chunk, int thread) {
    const Pool pool = *arguments;  // A copy, which stores cannot alias.
    int first = 0;
    for (int at = 0; at < chunk; at++) first += pool.step->chunks[at].length;
    const int length = pool.step->chunks[chunk].length, end = first + length;
    copy_row(&pool.input, pool.mode == LAST_ROW ? end - 1 : first, &pool.output, chunk, 1);
    if (pool.mode == FIRST_ROW || pool.mode == LAST_ROW) return;
    for (int row = first + 1; row < end; row++)
        for (int at = 0, left = pool.input.width; left > 0; at += LANES, left -= LANES) {
            const Vec own = load_columns(&pool.input, row, at, left);
            const Vec kept = load_columns(&pool.output, chunk, at, left);
            const Vec sum = kept + own, largest = vec_max(kept, own);
            store_columns(&pool.output, chunk, at, pool.mode == MEAN ? sum : largest, left);
        }
    if (pool.mode == MEAN) copy_row(&pool.output, chunk, &pool.output, chunk, 1.0f / length);
}

KERNEL(pool, Pool, count_chunks, run_pool);
