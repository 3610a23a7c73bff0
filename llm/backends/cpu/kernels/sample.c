// Picks a token from each row of logits, without sorting. A task is one request.
//
// Each filter is a cut-off on the weights exp((logit - largest) / temperature), found by
// bisection.
#include <float.h>

#include "activation.h"
#include "exp2.h"

// These two match `SampleRequest` and `SAMPLING` in step.py.
STRUCT(SampleRequest, int32_t logits_index, slot;);
STRUCT(Sampling, float temperature, top_p, min_p; int32_t top_k; double draw; int64_t is_masked;);

STRUCT(Sample,
    Activation logits;
    Activation scratch;  // Two rows for each thread.
    const SampleRequest *requests;
    int32_t *tokens;
    int32_t request_count, masks_stride;
    // By slot:
    const Sampling *sampling;
    const uint32_t *masks;
);

typedef struct {
    float *values;
    int count;
} Weights;

static int count_requests(const Sample *sample) { return sample->request_count; }

INLINE Vec weights_at(Weights weights, int at) {
    return vec_load_some(weights.values + at, weights.count - at, 0);
}

// The mass of the weights at or above a positive cut-off, or else their number.
static double measure(Weights weights, float cut_off, bool mass) {
    enum { RUN = 64 * LANES };  // Short runs keep the rounding of float sums small.
    double total = 0;
    for (int run = 0; run < weights.count; run += RUN) {
        Vec sum = vec_splat(0);
        for (int at = run; at < min_int(run + RUN, weights.count); at += LANES) {
            Vec values = weights_at(weights, at);
            sum += vec_keep(mass ? values : vec_splat(1), (Bits)(values >= cut_off));
        }
        total += vec_sum(sum);
    }
    return total;
}

// Copies the weights at or above the cut-off. `to` may be where they already lie.
static Weights gather(Weights weights, float cut_off, float *to) {
    int count = 0;
    for (int at = 0; at < weights.count; at += LANES) {
        Vec values = weights_at(weights, at);
        if (vec_largest(values) < cut_off) continue;
        for (int lane = 0; lane < LANES; lane++) {
            to[count] = values[lane];
            count += values[lane] >= cut_off;
        }
    }
    return (Weights){to, count};
}

// The highest cut-off, from `lowest` to 1, whose measure reaches the target.
static float find_cut_off(Weights weights, float lowest, bool mass, double target, float *scratch) {
    // Positive floats are ordered like their bits.
    union { float value; int32_t bits; } low = {lowest}, high = {nextafterf(1, 2)}, middle;
    while (high.bits - low.bits > 1) {
        middle.bits = low.bits + (high.bits - low.bits) / 2;
        if (measure(weights, middle.value, mass) < target) {
            high = middle;
            continue;
        }
        low = middle;
        // Nothing below can matter now. Copying pays only when it drops most of the weights.
        if (measure(weights, low.value, false) < weights.count / 8)
            weights = gather(weights, low.value, scratch);
    }
    return low.value;
}

static int draw_token(Weights weights, float cut_off, double draw) {
    enum { RUN = 16 * LANES };
    double remaining = draw * measure(weights, cut_off, true);
    int last_kept = NO_TOKEN, from = 0;
    // Skip whole runs, stopping at the last that holds any mass: rounding may overshoot.
    double passed = 0;
    for (int run = 0; run < weights.count && passed <= remaining; run += RUN) {
        Weights part = {weights.values + run, min_int(RUN, weights.count - run)};
        double mass = measure(part, cut_off, true);
        if (mass > 0) {
            remaining -= passed;
            passed = mass;
            from = run;
        }
    }
    for (int at = from; at < min_int(from + RUN, weights.count) && remaining >= 0; at++)
        if (weights.values[at] >= cut_off) {
            remaining -= weights.values[at];
            last_kept = at;
        }
    return last_kept;
}

// A logit that is not finite stays so, for the caller to find.
static void apply_mask(float *logits, int vocab, const uint32_t *mask) {
    Bits lane_bits;
    for (int lane = 0; lane < LANES; lane++) lane_bits[lane] = 1u << lane;
    for (int at = 0; at < vocab; at += LANES) {
        Bits allowed = (Bits)((lane_bits & mask[at / 32] >> at % 32) != 0);
        Vec values = vec_load(logits + at);
        Vec lowest = vec_keep(values * 0 - FLT_MAX, ~allowed);
        vec_store(logits + at, vec_keep(values, allowed) + lowest);
    }
}

static int sample_row(const float *logits, int vocab, const Sampling *settings, float *scratch) {
    Vec lane_largest = vec_splat(logits[0]), zero_if_finite = vec_splat(0);
    for (int at = 0; at < vocab; at += LANES) {
        Vec values = vec_load_some(logits + at, vocab - at, logits[0]);
        lane_largest = vec_max(lane_largest, values);
        zero_if_finite += values * 0;
    }
    if (vec_sum(zero_if_finite) != 0) return NO_TOKEN;
    float largest = vec_largest(lane_largest);
    if (settings->temperature == 0) {
        int at = 0;
        while (vec_largest(vec_load_some(logits + at, vocab - at, logits[0])) < largest)
            at += LANES;
        while (logits[at] < largest) at++;
        return at;
    }

    Weights weights = {scratch, vocab};
    scratch += round_up(vocab, PANEL);
    for (int at = 0; at < vocab; at += LANES) {
        Vec below_largest = vec_load(logits + at) - largest;
        vec_store(weights.values + at, vec_exp2(below_largest * (LOG2_E / settings->temperature)));
    }
    float cut_off = 0x1p-64f;  // Too rare ever to be drawn.
    if (settings->top_k < vocab)
        cut_off = find_cut_off(weights, cut_off, false, settings->top_k, scratch);
    if (settings->top_p < 1) {
        double target = settings->top_p * measure(weights, cut_off, true);
        cut_off = find_cut_off(weights, cut_off, true, target, scratch);
    }
    return draw_token(weights, fmaxf(cut_off, settings->min_p), settings->draw);
}

static void run_sample(const Sample *sample, int index, int thread) {
    const SampleRequest request = sample->requests[index];
    const Sampling *settings = sample->sampling + request.slot;
    const int vocab = sample->logits.width;
    float *logits = float_row(&sample->logits, request.logits_index);
    if (settings->is_masked)
        apply_mask(logits, vocab, sample->masks + (size_t)request.slot * sample->masks_stride);
    sample->tokens[index] =
        sample_row(logits, vocab, settings, float_row(&sample->scratch, 2 * thread));
}

KERNEL(sample, Sample, count_requests, run_sample);
