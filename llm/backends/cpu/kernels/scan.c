// The recurrences of gated DeltaNet and Mamba-2. A task is one head of one chunk.
//
// Tokens are taken one by one in float32, so the result does not depend on where chunks are cut.
// A head's state lies in slices of PANEL value columns, each [key_dim][its columns]. Slices are
// independent, and one stays in the L1 cache for a whole run of tokens.
#include "activation.h"
#include "step.h"

enum { RUN_TOKENS = 8 };
static const float L2_EPSILON = 1e-6f;

// See `ScanSpec` in ops/scan.py.
STRUCT(Scan,
    const Step *step;
    Placement state;
    Activation queries, keys, values, steps, output;
    Activation betas;  // For the delta rule only.
    const float *skip;  // For Mamba-2 only.
    const float *decay_rates, *step_bias;
    float lowest_step, highest_step;
    int32_t heads, key_heads, key_dim, value_dim;
);

// What one token does to one head.
typedef struct {
    float query[MAX_SCAN_DIM], key[MAX_SCAN_DIM], value[MAX_SCAN_DIM];
    float decay, strength;
    int row;
    const float *before;
    float *after;
} TokenUpdate;

static int count_tasks(const Scan *scan) { return scan->step->chunk_count * scan->heads; }

INLINE void read_unit_vector(const Activation *x, int row, int first, int count, float scale,
                             float *to) {
    const float factor = scale / sqrtf(sum_of_squares(x, row, first, count) + L2_EPSILON);
    for (int at = 0; at < count; at += LANES)
        vec_store(to + at, load_columns(x, row, first + at, count - at) * factor);
}

INLINE void prepare_token(const Scan *scan, int row, int head, const bool is_delta,
                          TokenUpdate *update) {
    const int dim = scan->key_dim, first_key = head / (scan->heads / scan->key_heads) * dim;
    float step = load_columns(&scan->steps, row, head, 1)[0] + scan->step_bias[head];
    step = step > 20 ? step : log1pf(expf(step));
    if (step < scan->lowest_step) step = scan->lowest_step;
    if (step > scan->highest_step) step = scan->highest_step;
    update->row = row;
    update->decay = expf(-scan->decay_rates[head] * step);
    read_columns(&scan->values, row, head * scan->value_dim, scan->value_dim, update->value);
    if (is_delta) {
        update->strength = 1 / (1 + expf(-load_columns(&scan->betas, row, head, 1)[0]));
        read_unit_vector(&scan->queries, row, first_key, dim, 1 / sqrtf(dim), update->query);
        read_unit_vector(&scan->keys, row, first_key, dim, 1, update->key);
    } else {
        update->strength = step;
        read_columns(&scan->queries, row, first_key, dim, update->query);
        read_columns(&scan->keys, row, first_key, dim, update->key);
    }
}

// Takes one token into the slice of `width` columns from `first`, and writes their outputs.
// Even and odd key dimensions have their own sums, so that additions need not wait for each other.
INLINE void update_slice(const Scan *scan, const TokenUpdate *update, int head, int first,
                         const int width, const bool is_delta, const bool streams) {
    const int dim = scan->key_dim, counts[2] = {min_int(width, LANES), max_int(0, width - LANES)};
    const float *before = update->before + first * dim, decay = update->decay;
    float *after = update->after + first * dim;
    Vec recalled[2][2] = {0}, outputs[2][2] = {0}, values[2], changes[2];
    for (int at = 0; is_delta && at < dim; at += 2)
        UNROLLED for (int odd = 0; odd < 2; odd++)
            UNROLLED for (int half = 0; half < 2; half++) {
                const int index = (at + odd) * width + half * LANES;
                const Vec state = vec_load_some(before + index, counts[half], 0);
                const Vec key = vec_splat(update->key[at + odd]);
                recalled[odd][half] = vec_fma(state, key, recalled[odd][half]);
            }
    UNROLLED for (int half = 0; half < 2; half++) {
        values[half] = vec_load_some(update->value + first + half * LANES, counts[half], 0);
        // Mamba-2 recalls nothing, so it adds the whole value.
        const Vec known = (recalled[0][half] + recalled[1][half]) * decay;
        changes[half] = (values[half] - known) * update->strength;
    }
    for (int at = 0; at < dim; at += 2)
        UNROLLED for (int odd = 0; odd < 2; odd++) {
            const Vec key = vec_splat(update->key[at + odd]);
            const Vec query = vec_splat(update->query[at + odd]);
            UNROLLED for (int half = 0; half < 2; half++) {
                const int index = (at + odd) * width + half * LANES;
                const Vec decayed = vec_load_some(before + index, counts[half], 0) * decay;
                const Vec state = vec_fma(key, changes[half], decayed);
                if (streams)
                    vec_stream(after + index, state);
                else
                    vec_store_some(after + index, state, counts[half]);
                outputs[odd][half] = vec_fma(state, query, outputs[odd][half]);
            }
        }
    UNROLLED for (int half = 0; half < 2; half++) {
        Vec output = outputs[0][half] + outputs[1][half];
        if (!is_delta) output += values[half] * scan->skip[head];
        const int column = head * scan->value_dim + first + half * LANES;
        store_columns(&scan->output, update->row, column, output, counts[half]);
    }
}

// A head's columns lie far apart from row to row, so the processor would not prefetch them.
INLINE void prefetch_token(const Scan *scan, int row, int head) {
    const int first_key = head / (scan->heads / scan->key_heads) * scan->key_dim;
    prefetch_columns(&scan->queries, row, first_key, scan->key_dim);
    prefetch_columns(&scan->keys, row, first_key, scan->key_dim);
    prefetch_columns(&scan->values, row, head * scan->value_dim, scan->value_dim);
    prefetch_columns(&scan->output, row, head * scan->value_dim, scan->value_dim);
}

// A chunk's last state goes to another page than the one it came from, and is not read again in
// this step. Streaming it saves reading that page first, which is a third of a decode's traffic.
INLINE bool can_stream(const float *after, const float *scratch) {
    return after != scratch && (uintptr_t)after % sizeof(Vec) == 0;
}

INLINE void run_scan(const Scan *scan, int task, const bool is_delta) {
    const Step *step = scan->step;
    const int index = task / scan->heads, head = task % scan->heads;
    int row = 0;
    for (int c = 0; c < index; c++) row += step->chunks[c].length;
    // The state after a token lies here, unless that token has a target in the cache.
    float scratch[MAX_SCAN_DIM * MAX_SCAN_DIM] __attribute__((aligned(64)));
    const float *state = state_piece(step, &scan->state, step->state_sources[index], head);
    if (!state) state = memset(scratch, 0, scan->key_dim * scan->value_dim * sizeof(float));

    for (const int end = row + step->chunks[index].length; row < end; row += RUN_TOKENS) {
        TokenUpdate updates[RUN_TOKENS];
        const int count = min_int(RUN_TOKENS, end - row);
        for (int token = 0; token < count; token++) {
            prepare_token(scan, row + token, head, is_delta, updates + token);
            float *target = state_piece(step, &scan->state, step->state_targets[row + token], head);
            updates[token].before = state;
            state = updates[token].after = target ? target : scratch;
        }
        for (int first = 0; first < scan->value_dim; first += PANEL)
            for (int token = 0; token < count; token++) {
                const int later = row + RUN_TOKENS + token;
                if (!first && later < end) prefetch_token(scan, later, head);
                // With a constant width, the compiler drops the code for partial vectors.
                const int width = scan->value_dim - first;
                if (width < PANEL)
                    update_slice(scan, updates + token, head, first, width, is_delta, false);
                else if (row + token + 1 == end && can_stream(updates[token].after, scratch))
                    update_slice(scan, updates + token, head, first, PANEL, is_delta, true);
                else
                    update_slice(scan, updates + token, head, first, PANEL, is_delta, false);
            }
    }
}

static void run_delta_rule(const Scan *scan, int task, int thread) { run_scan(scan, task, true); }
static void run_mamba2(const Scan *scan, int task, int thread) { run_scan(scan, task, false); }

KERNEL(gated_delta_rule, Scan, count_tasks, run_delta_rule);
KERNEL(mamba2_scan, Scan, count_tasks, run_mamba2);
