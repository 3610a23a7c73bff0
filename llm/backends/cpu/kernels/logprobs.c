// Finds what logprobs need from rows of logits: the log-sum-exp, a token's rank and the top k.
//
// A task of `score_parts` is one part of one row, and a task of `merge_parts` joins a row's parts
// in order. Parts lie at fixed positions, so no result depends on the batch or on the threads.
#include "exp2.h"

// A part stays in the cache between its two passes. Short runs keep the rounding of sums small.
enum { PART = 16384, RUN = 64 * LANES };

STRUCT(ScoredRow,
    const float *logits;
    int32_t token, count;
    // The results; see `Scores` in logprobs.py.
    double largest, log_total;
    int32_t rank, found;
);

// The total is that of exp(logit - largest). `above` counts the logits that beat the token's.
STRUCT(PartScores, double largest, total; int32_t above, nans, found;);

STRUCT(Logprobs,
    ScoredRow *rows;
    PartScores *parts;  // [row][part]
    int32_t *likeliest;  // [row][max_count]
    int32_t *part_likeliest;  // [row][part][max_count]
    int32_t row_count, vocab, max_count;
);

EXPORT int parts_in_row(int vocab) { return ceil_div(vocab, PART); }

static int count_rows(const Logprobs *all) { return all->row_count; }
static int count_parts(const Logprobs *all) { return all->row_count * parts_in_row(all->vocab); }

INLINE int32_t *part_tokens(const Logprobs *all, size_t part) {
    return all->part_likeliest + part * all->max_count;
}

// Inserts a token into a row's sorted top k, behind its equals. Returns their new number.
INLINE int insert_token(const ScoredRow *row, int32_t *tokens, int found, int token) {
    const float *logits = row->logits, value = logits[token];
    const bool is_full = found == row->count;
    if (isnan(value) || (is_full && value <= logits[tokens[found - 1]])) return found;
    int at = is_full ? found - 1 : found++;
    for (; at && logits[tokens[at - 1]] < value; at--) tokens[at] = tokens[at - 1];
    tokens[at] = token;
    return found;
}

// NaNs are left out.
INLINE float largest_logit(const float *logits, int first, int end) {
    Vec largest = vec_splat(-INFINITY);
    for (int at = first; at < end; at += LANES) {
        const Vec values = vec_load_some(logits + at, end - at, -INFINITY);
        const Bits is_larger = (Bits)(values > largest);
        largest = (Vec)(((Bits)values & is_larger) | ((Bits)largest & ~is_larger));
    }
    return vec_largest(largest);
}

// Returns the part's largest logit, and fills in its top k.
static float find_likeliest(const ScoredRow *row, int first, int end, int32_t *tokens, int *found) {
    enum { BLOCK = 4 * LANES };
    if (!row->count) return largest_logit(row->logits, first, end);
    for (int block = first; block < end; block += BLOCK) {
        const int block_end = min_int(block + BLOCK, end);
        const float largest = largest_logit(row->logits, block, block_end);
        if (*found == row->count && largest <= row->logits[tokens[*found - 1]]) continue;
        for (int at = block; at < block_end; at++) *found = insert_token(row, tokens, *found, at);
    }
    return *found ? row->logits[tokens[0]] : -INFINITY;
}

static void run_score_parts(const Logprobs *all, int task, int thread) {
    const int parts = parts_in_row(all->vocab);
    const ScoredRow row = all->rows[task / parts];
    const int first = task % parts * PART, end = min_int(first + PART, all->vocab);
    int found = 0;
    const float largest = find_likeliest(&row, first, end, part_tokens(all, task), &found);
    const float chosen = row.logits[row.token], shift = isfinite(largest) ? largest : 0;
    double total = 0;
    Ints above = {0}, nans = {0};
    for (int run = first; run < end; run += RUN) {
        Vec sum = vec_splat(0);
        for (int at = run; at < min_int(run + RUN, end); at += LANES) {
            const Vec values = vec_load_some(row.logits + at, end - at, -INFINITY);
            sum += vec_exp2((values - shift) * LOG2_E);
            above -= values > chosen;
            nans -= values != values;
        }
        total += vec_sum(sum);
    }
    all->parts[task] = (PartScores){
        .largest = largest,
        .total = total,
        .above = vec_sum(__builtin_convertvector(above, Vec)),
        .nans = vec_sum(__builtin_convertvector(nans, Vec)),
        .found = found,
    };
}

// Each NaN takes a place in the top k without being listed. Ties at the new cut-off stay.
static int give_way_to_nans(const ScoredRow *row, const int32_t *tokens, int found, int nans) {
    if (nans >= row->count) return 0;
    const float cut_off = row->logits[tokens[row->count - nans - 1]];
    while (row->logits[tokens[found - 1]] < cut_off) found--;
    return found;
}

static void run_merge_parts(const Logprobs *all, int index, int thread) {
    const int part_count = parts_in_row(all->vocab);
    const PartScores *parts = all->parts + index * part_count;
    ScoredRow *row = all->rows + index;
    int32_t *tokens = all->likeliest + index * all->max_count;
    double largest = -INFINITY, total = 0;
    int above = 0, nans = 0, found = 0;
    for (int s = 0; s < part_count; s++) largest = fmax(largest, parts[s].largest);
    for (int s = 0; s < part_count; s++) {
        total += parts[s].total * exp(parts[s].largest - largest);
        above += parts[s].above;
        nans += parts[s].nans;
        const int32_t *own = part_tokens(all, index * part_count + s);
        for (int at = 0; at < parts[s].found; at++)
            found = insert_token(row, tokens, found, own[at]);
    }
    row->largest = largest;
    row->log_total = nans || !isfinite(largest) ? NAN : log(total);
    row->rank = 1 + above;
    row->found = give_way_to_nans(row, tokens, found, nans);
}

KERNEL(score_parts, Logprobs, count_parts, run_score_parts);
KERNEL(merge_parts, Logprobs, count_rows, run_merge_parts);
