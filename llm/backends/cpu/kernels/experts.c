// A mixture of experts around the matmuls: picks each row's experts, lays the rows out expert
// by expert, and adds the results back up.
#include <math.h>

#include "step.h"

enum { EXPERT_BLOCK_TILES = 8 };

static int count_one(const Op *op) { return 1; }
static int count_rows(const Op *op) { return *op->rows; }

// Fills in the row's experts, likeliest first, and their shares. Overwrites the scores.
static void pick_experts(const Routing *routing, float *scores, int32_t *picked, float *shares) {
    float largest = scores[0], total = 0, picked_total = 0;
    for (int e = 1; e < routing->experts; e++) largest = scores[e] > largest ? scores[e] : largest;
    if (!routing->normalized)
        for (int e = 0; e < routing->experts; e++) total += expf(scores[e] - largest);
    for (int rank = 0; rank < routing->active; rank++) {
        int best = 0;
        for (int e = 1; e < routing->experts; e++) best = scores[e] > scores[best] ? e : best;
        picked[rank] = best;
        picked_total += shares[rank] = expf(scores[best] - largest);
        scores[best] = -INFINITY;
    }
    for (int rank = 0; rank < routing->active; rank++)
        shares[rank] /= routing->normalized ? picked_total : total;
}

static void run_pick(const Op *op, int row, int thread) {
    const Routing *routing = op->routing;
    pick_experts(routing, float_row(op->input, row, op->input_width),
                 routing->places + row * routing->active, routing->shares + row * routing->active);
}

// Turns each picked expert into a place among that expert's rows, which start a new tile.
static void run_place(const Op *op, int task, int thread) {
    Routing *routing = op->routing;
    const int picks = *op->rows * routing->active;
    int next_place[routing->experts];
    memset(next_place, 0, sizeof next_place);
    for (int pick = 0; pick < picks; pick++) next_place[routing->places[pick]]++;
    int first = 0;
    routing->block_count = 0;
    for (int expert = 0; expert < routing->experts; expert++) {
        int end = first + next_place[expert];
        for (int row = first; row < end; row += EXPERT_BLOCK_TILES * TILE_ROWS)
            routing->blocks[routing->block_count++] =
                (RowBlock){expert, row, min_int(row + EXPERT_BLOCK_TILES * TILE_ROWS, end)};
        next_place[expert] = first;
        first = round_up(end, TILE_ROWS);
    }
    for (int pick = 0; pick < picks; pick++)
        routing->places[pick] = next_place[routing->places[pick]]++;
}

static void run_spread(const Op *op, int row, int thread) {
    const Routing *routing = op->routing;
    const int width = op->input_width;
    for (int rank = 0; rank < routing->active; rank++)
        for (int at = 0; at < width; at += STRIP)
            memcpy((Operand *)op->output +
                       operand_index(routing->places[row * routing->active + rank], at, width),
                   (Operand *)op->input + operand_index(row, at, width), STRIP * sizeof(Operand));
}

static void run_add_routed(const Op *op, int row, int thread) {
    const Routing *routing = op->routing;
    const int width = op->output_width;
    float *out = float_row(op->output, row, width);
    for (int pick = row * routing->active; pick < (row + 1) * routing->active; pick++) {
        const float *in = float_row(op->input, routing->places[pick], width);
        Vec share = vec_splat(routing->shares[pick] * op->scale);
        for (int at = 0; at < width; at += LANES)
            vec_store(out + at, vec_fma(vec_load(in + at), share, vec_load(out + at)));
    }
}

EXPORT const Kernel pick = {count_rows, run_pick};
EXPORT const Kernel place = {count_one, run_place};
EXPORT const Kernel spread = {count_rows, run_spread};
EXPORT const Kernel add_routed = {count_rows, run_add_routed};
