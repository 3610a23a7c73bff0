// A short causal convolution over each channel. A task is a run of one token's channels.
//
// Each token reads its earlier inputs from the rows before it, or from the chunk's source state.
// No state is written in place, so tokens do not depend on each other.
#include "activation.h"
#include "nonlinear.h"
#include "step.h"

enum { TASK_CHANNELS = 2048 };

// See `ConvSpec` in ops/conv.py.
STRUCT(Conv,
    const Step *step;
    Placement state;
    Activation input, output;  // Both are floats.
    const float *weights, *bias;
    int32_t taps;
    Nonlinearity function;
);

static int tasks_per_token(const Conv *conv) { return ceil_div(conv->input.width, TASK_CHANNELS); }
static int count_tasks(const Conv *conv) { return conv->step->token_count * tasks_per_token(conv); }

// The input that a tap reads for this token, from channel `first` on.
INLINE const float *tap_inputs(const Conv *conv, int token, int tap, int first) {
    static const float before_the_text[TASK_CHANNELS];
    const Step *step = conv->step;
    const TokenLocation location = locate_token(step, token);
    const int back = conv->taps - 1 - tap;
    if (back <= location.in_chunk) return float_row(&conv->input, token - back) + first;
    const int source = step->state_sources[location.chunk - step->chunks];
    const float *piece = state_piece(step, &conv->state, source, location.in_chunk + tap);
    return piece ? piece + first : before_the_text;
}

static void run_conv(const Conv *arguments, int task, int thread) {
    const Conv conv = *arguments;  // A copy, which stores cannot alias.
    const int token = task / tasks_per_token(&conv);
    const int first = task % tasks_per_token(&conv) * TASK_CHANNELS;
    const int count = min_int(TASK_CHANNELS, conv.input.width - first);
    const int target = conv.step->state_targets[token];
    const float *inputs[conv.taps];
    for (int tap = 0; tap < conv.taps; tap++) inputs[tap] = tap_inputs(&conv, token, tap, first);
    for (int at = 0, left = count; left > 0; at += LANES, left -= LANES) {
        Vec sums = conv.bias ? vec_load_some(conv.bias + first + at, left, 0) : vec_splat(0);
        const float *weights = conv.weights + first + at;
        for (int tap = 0; tap < conv.taps; tap++, weights += conv.input.width)
            sums = vec_fma(vec_load_some(inputs[tap] + at, left, 0),
                           vec_load_some(weights, left, 0), sums);
        store_columns(&conv.output, token, first + at, activate(&conv.function, sums), left);
    }
    for (int tap = 1; target != NO_STATE && tap < conv.taps; tap++)
        memcpy(state_piece(conv.step, &conv.state, target, tap - 1) + first, inputs[tap],
               count * sizeof(float));
}

KERNEL(causal_conv, Conv, count_tasks, run_conv);
