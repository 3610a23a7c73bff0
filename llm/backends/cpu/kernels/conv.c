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
    Activation input, output;
    const float *weights, *bias;
    int32_t taps;
    Nonlinearity function;
);

static int tasks_per_token(const Conv *conv) { return ceil_div(conv->input.width, TASK_CHANNELS); }
static int count_tasks(const Conv *conv) { return conv->step->token_count * tasks_per_token(conv); }

// Copies some channels of the input that a tap reads for this token.
static void read_tap(const Conv *conv, int token, int tap, int first, int count, float *to) {
    const Step *step = conv->step;
    const TokenLocation location = locate_token(step, token);
    const int back = conv->taps - 1 - tap;
    if (back <= location.in_chunk) {
        read_columns(&conv->input, token - back, first, count, to);
        return;
    }
    const int source = step->state_sources[location.chunk - step->chunks];
    const float *piece = state_piece(step, &conv->state, source, location.in_chunk + tap);
    if (piece)
        memcpy(to, piece + first, count * sizeof(float));
    else
        memset(to, 0, count * sizeof(float));
}

static void run_conv(const Conv *arguments, int task, int thread) {
    const Conv conv = *arguments;  // A copy, which stores cannot alias.
    const int token = task / tasks_per_token(&conv);
    const int first = task % tasks_per_token(&conv) * TASK_CHANNELS;
    const int count = min_int(TASK_CHANNELS, conv.input.width - first);
    const int target = conv.step->state_targets[token];
    float inputs[TASK_CHANNELS], sums[TASK_CHANNELS];
    for (int at = 0; at < count; at++) sums[at] = conv.bias ? conv.bias[first + at] : 0;
    for (int tap = 0; tap < conv.taps; tap++) {
        read_tap(&conv, token, tap, first, count, inputs);
        const float *weights = conv.weights + (size_t)tap * conv.input.width + first;
        for (int at = 0; at < count; at++) sums[at] += inputs[at] * weights[at];
        if (tap && target != NO_STATE)
            memcpy(state_piece(conv.step, &conv.state, target, tap - 1) + first, inputs,
                   count * sizeof(float));
    }
    for (int at = 0; at < count; at += LANES) {
        const Vec result = activate(&conv.function, vec_load_some(sums + at, count - at, 0));
        store_columns(&conv.output, token, first + at, result, count - at);
    }
}

KERNEL(causal_conv, Conv, count_tasks, run_conv);
