// Sums and gathers rows across the ranks that share a model, through memory that all have mapped.
//
// Each rank offers its rows in its slot, meets the others, and then reads all the slots in the
// order of the ranks. So every rank gets the same bits, whatever the number of rows. A rank's two
// slots take turns: it writes one again only after a later meeting, when all have read it.
#include <stdatomic.h>

#include "activation.h"
#include "waiting.h"

// The start of a rank's region. Its slots lie at the end; see rank.py.
typedef struct {
    _Atomic uint64_t meetings;  // How many the rank has come to.
    bool wants_to_stop[2];  // At its latest meetings, in turn.
} Flags;

// One round of a collective: as many rows from `first_row` on as a slot holds.
STRUCT(Exchange,
    Step *step;
    uint8_t *regions;
    int64_t region_bytes, slot_bytes;
    int32_t rank, ranks;
    int32_t first_row, slot_rows, slot_stride;
    Activation own, output;  // Both are floats.
    int32_t adds_to_output;  // For sum_offers.
    const int32_t *edges;  // For gather_offers: each rank's first column, and then the width.
);

// A long wait sleeps for this part of its time so far, which bounds what oversleeping costs.
static const double SLEEP_SHARE = 1.0 / 32, LONGEST_SLEEP_SECONDS = 1e-3;

static Flags *flags_of(const Exchange *exchange, int rank) {
    return (Flags *)(exchange->regions + rank * exchange->region_bytes);
}

static uint64_t own_meetings(const Exchange *exchange) {
    return atomic_load(&flags_of(exchange, exchange->rank)->meetings);
}

static float *slot_row(const Exchange *exchange, int rank, uint64_t meeting, int row) {
    uint8_t *end = exchange->regions + (rank + 1) * exchange->region_bytes;
    return (float *)(end - (1 + meeting % 2) * exchange->slot_bytes) + row * exchange->slot_stride;
}

// These are the step's true rows, so ranks agree on the rounds even if their buckets differ.
static int count_rows(const Exchange *exchange) {
    return max_int(0, min_int(exchange->slot_rows, *exchange->own.count - exchange->first_row));
}

static void run_offer(const Exchange *exchange, int row, int thread) {
    memcpy(slot_row(exchange, exchange->rank, own_meetings(exchange) + 1, row),
           float_row(&exchange->own, exchange->first_row + row),
           exchange->own.width * sizeof(float));
}

KERNEL(offer, Exchange, count_rows, run_offer);

// It never gives up. If a rank dies, the server kills the others.
static void await_rank(const Flags *other, uint64_t meeting) {
    double began = 0;
    for (unsigned spins = 1; atomic_load(&other->meetings) < meeting; spins++) {
        if (!spin(spins)) continue;
        if (!began) began = now();
        const double waited = now() - began;
        const double sleep = fmin(waited * SLEEP_SHARE, LONGEST_SLEEP_SECONDS);
        if (waited > SPIN_SECONDS) nanosleep(&(struct timespec){.tv_nsec = sleep * 1e9}, NULL);
    }
}

static int count_meetings(const Exchange *exchange) { return count_rows(exchange) > 0; }

// Ranks learn at different moments that a step is abandoned. So they vote, and all stop here.
static void run_meet(const Exchange *exchange, int task, int thread) {
    Flags *own = flags_of(exchange, exchange->rank);
    const uint64_t meeting = own_meetings(exchange) + 1;
    own->wants_to_stop[meeting % 2] = is_abandoned(exchange->step);
    atomic_store(&own->meetings, meeting);
    for (int rank = 0; rank < exchange->ranks; rank++) {
        const Flags *other = flags_of(exchange, rank);
        await_rank(other, meeting);
        if (other->wants_to_stop[meeting % 2]) exchange->step->is_stopped = true;
    }
}

KERNEL(meet, Exchange, count_meetings, run_meet);

static void run_sum_offers(const Exchange *arguments, int row, int thread) {
    const Exchange exchange = *arguments;  // A copy, which stores cannot alias.
    const uint64_t meeting = own_meetings(&exchange);
    const float *offers[exchange.ranks];
    for (int rank = 0; rank < exchange.ranks; rank++)
        offers[rank] = slot_row(&exchange, rank, meeting, row);
    float *out = float_row(&exchange.output, exchange.first_row + row);
    for (int at = 0, left = exchange.own.width; left > 0; at += LANES, left -= LANES) {
        Vec sum = vec_load_some(offers[0] + at, left, 0);
        for (int rank = 1; rank < exchange.ranks; rank++)
            sum += vec_load_some(offers[rank] + at, left, 0);
        if (exchange.adds_to_output) sum += vec_load_some(out + at, left, 0);
        vec_store_some(out + at, sum, left);
    }
}

KERNEL(sum_offers, Exchange, count_rows, run_sum_offers);

// The rank's own columns are in the output already.
static void run_gather_offers(const Exchange *exchange, int row, int thread) {
    float *out = float_row(&exchange->output, exchange->first_row + row);
    const int32_t *edges = exchange->edges;
    for (int rank = 0; rank < exchange->ranks; rank++)
        if (rank != exchange->rank)
            memcpy(out + edges[rank], slot_row(exchange, rank, own_meetings(exchange), row),
                   (edges[rank + 1] - edges[rank]) * sizeof(float));
}

KERNEL(gather_offers, Exchange, count_rows, run_gather_offers);

// An RMS norm whose columns are spread over some ranks; see ops/collective.py. A task is one row.
STRUCT(SpreadNorm,
    Activation input, means, output;
    const float *weights;
    float epsilon;
    int32_t group, ranks;  // This rank's column of `means`, and how many ranks add to it.
);

#define COUNT_NORMS(arguments) (*(arguments)->input.count)

static void run_mean_squares(const SpreadNorm *norm, int row, int thread) {
    const int width = norm->input.width;
    float *means = memset(float_row(&norm->means, row), 0, norm->means.width * sizeof(float));
    means[norm->group] = sum_of_squares(&norm->input, row, 0, width) / (width * norm->ranks);
}

static void run_finish_rms_norm(const SpreadNorm *arguments, int row, int thread) {
    const SpreadNorm norm = *arguments;
    const float factor = 1 / sqrtf(float_row(&norm.means, row)[norm.group] + norm.epsilon);
    for (int at = 0, left = norm.input.width; left > 0; at += LANES, left -= LANES) {
        const Vec values = load_columns(&norm.input, row, at, left) * factor;
        const Vec weights = vec_load_some(norm.weights + at, left, 0);
        store_columns(&norm.output, row, at, values * weights, left);
    }
}

KERNEL(mean_squares, SpreadNorm, COUNT_NORMS, run_mean_squares);
KERNEL(finish_rms_norm, SpreadNorm, COUNT_NORMS, run_finish_rms_norm);
