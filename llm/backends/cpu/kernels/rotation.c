// Computes RoPE's cosines and sines for a step's tokens, once for all layers. A task is one token.
#include "activation.h"
#include "step.h"

enum { ROPE_AXES = 3 };

STRUCT(Rotation,
    const Step *step;
    Activation output;  // The cosines, then the sines.
    const float *frequencies;  // For short sequences, then for long ones.
    const float *axes;  // With multimodal RoPE, which of a token's positions turns each pair.
    float amplitude;
);

static int count_tokens(const Rotation *rotation) { return rotation->step->token_count; }

static void run_rotation(const Rotation *rotation, int token, int thread) {
    const TokenLocation location = locate_token(rotation->step, token);
    const int pairs = rotation->output.width / 2;
    const float *frequencies = rotation->frequencies + (location.chunk->is_long ? pairs : 0);
    float *row = float_row(&rotation->output, token);
    const int32_t *by_axis = rotation->axes ? rotation->step->rope_positions : NULL;
    for (int at = 0; at < pairs; at++) {
        const int position =
            by_axis ? by_axis[ROPE_AXES * token + (int)rotation->axes[at]] : location.position;
        const float angle = position * frequencies[at];
        row[at] = cosf(angle) * rotation->amplitude;
        row[pairs + at] = sinf(angle) * rotation->amplitude;
    }
}

KERNEL(rotation, Rotation, count_tokens, run_rotation);
