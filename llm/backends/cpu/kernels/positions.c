// Adds learned embeddings of positions and token types to rows of floats. A task is one token.
#include "activation.h"
#include "step.h"

// See `PositionSpec` in ops/positions.py.
STRUCT(AddPositions,
    const Step *step;
    Activation rows;
    const float *table, *types;
    const int32_t *second_starts;  // By slot.
    int32_t padding_token;  // NO_TOKEN if every token is counted, from 0.
);

static int count_tokens(const AddPositions *add) { return add->step->token_count; }

static int learned_position(const AddPositions *add, TokenLocation location) {
    const int padding = add->padding_token;
    if (padding == NO_TOKEN) return location.position;
    const Step *step = add->step;
    const int32_t *tokens = step->tokens + (size_t)location.chunk->slot * step->tokens_stride;
    if (tokens[location.position] == padding) return padding;
    int counted = 0;
    for (int at = 0; at <= location.position; at++) counted += tokens[at] != padding;
    return padding + counted;
}

static void run_add_positions(const AddPositions *add, int token, int thread) {
    const TokenLocation location = locate_token(add->step, token);
    const int width = add->rows.width;
    float *restrict row = float_row(&add->rows, token);
    const float *position = add->table + (size_t)learned_position(add, location) * width;
    for (int at = 0; at < width; at++) row[at] += position[at];
    if (!add->types) return;
    const bool is_second = location.position >= add->second_starts[location.chunk->slot];
    const float *type = is_second ? add->types + width : add->types;
    for (int at = 0; at < width; at++) row[at] += type[at];
}

KERNEL(add_positions, AddPositions, count_tokens, run_add_positions);
