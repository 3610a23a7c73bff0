// A mixture of experts around the matmuls: chooses each token's experts, sorts the tokens by
// expert, and adds the results back up.
#include "activation.h"

enum { EXPERT_BLOCK_TILES = 8, NO_ROW = -1 };

// Each token's `active` assignments to experts.
STRUCT(Routing,
    int32_t experts, active;
    int32_t first_held, end_held;  // This rank's experts. An assignment to another gets NO_ROW.
    const int32_t *token_count;
    // [token][rank]. `rows` holds the expert until moe_sort makes it the row among the sorted.
    int32_t *rows;
    float *weights;
    RowBlock *blocks;
    int32_t *block_count;
);

// See `RouterSpec` in ops/moe.py. An option that is not in use is zero.
STRUCT(MoeTopk,
    Routing routing;
    Activation logits;
    const float *bias, *expert_scales;
    int32_t is_sigmoid, is_normalized, groups, kept_groups, groups_ranked_by;
    float epsilon, scale;
);

#define COUNT_TOKENS(arguments) (*(arguments)->routing.token_count)

// Returns the index of the largest value, and sets that value to -infinity.
static int take_largest(float *values, int count) {
    int best = 0;
    for (int at = 1; at < count; at++) best = values[at] > values[best] ? at : best;
    values[best] = -INFINITY;
    return best;
}

static void score_experts(const MoeTopk *topk, const float *logits, float *scores) {
    const int experts = topk->routing.experts;
    if (topk->is_sigmoid) {
        for (int e = 0; e < experts; e++) scores[e] = 1 / (1 + expf(-logits[e]));
        return;
    }
    float largest = logits[0], total = 0;
    for (int e = 1; e < experts; e++) largest = logits[e] > largest ? logits[e] : largest;
    for (int e = 0; e < experts; e++) total += scores[e] = expf(logits[e] - largest);
    for (int e = 0; e < experts; e++) scores[e] /= total;
}

// Sets the ranks of the experts outside the best groups to -infinity.
static void keep_best_groups(const MoeTopk *topk, float *ranks) {
    const int size = topk->routing.experts / topk->groups;
    float group_ranks[topk->groups], members[size];
    bool is_kept[topk->groups];
    for (int group = 0; group < topk->groups; group++) {
        memcpy(members, ranks + group * size, sizeof members);
        group_ranks[group] = is_kept[group] = 0;
        for (int n = 0; n < topk->groups_ranked_by; n++)
            group_ranks[group] += ranks[group * size + take_largest(members, size)];
    }
    for (int n = 0; n < topk->kept_groups; n++)
        is_kept[take_largest(group_ranks, topk->groups)] = true;
    for (int e = 0; e < topk->routing.experts; e++)
        ranks[e] = is_kept[e / size] ? ranks[e] : -INFINITY;
}

static void run_topk(const MoeTopk *topk, int token, int thread) {
    const int experts = topk->routing.experts, active = topk->routing.active;
    const float *logits = float_row(&topk->logits, token);
    float scores[experts], ranks[experts], total = 0;
    score_experts(topk, logits, scores);
    // A sigmoid saturates, so without a bias or groups the logits themselves are ranked.
    for (int e = 0; e < experts; e++)
        ranks[e] = topk->bias ? scores[e] + topk->bias[e] : topk->groups ? scores[e] : logits[e];
    if (topk->groups) keep_best_groups(topk, ranks);
    int32_t *chosen = topk->routing.rows + token * active;
    for (int rank = 0; rank < active; rank++) {
        chosen[rank] = take_largest(ranks, experts);
        total += scores[chosen[rank]];
    }
    const float factor = topk->is_normalized ? topk->scale / (total + topk->epsilon) : topk->scale;
    for (int rank = 0; rank < active; rank++) {
        const float own_scale = topk->expert_scales ? topk->expert_scales[chosen[rank]] : 1;
        topk->routing.weights[token * active + rank] = scores[chosen[rank]] * factor * own_scale;
    }
}

KERNEL(moe_topk, MoeTopk, COUNT_TOKENS, run_topk);

static int count_one(const Routing *routing) { return 1; }

// Gives each assignment a row among its expert's rows, which start a new tile.
static void run_sort(const Routing *routing, int task, int thread) {
    const int assignments = *routing->token_count * routing->active;
    int next_row[routing->experts], first = 0, blocks = 0;
    memset(next_row, 0, sizeof next_row);
    for (int at = 0; at < assignments; at++) next_row[routing->rows[at]]++;
    for (int expert = routing->first_held; expert < routing->end_held; expert++) {
        const int end = first + next_row[expert];
        const int block_rows = even_block_rows(end - first, EXPERT_BLOCK_TILES);
        const int matrix = expert - routing->first_held;
        for (int row = first; row < end; row += block_rows)
            routing->blocks[blocks++] =
                (RowBlock){.matrix = matrix, .first = row, .end = min_int(row + block_rows, end)};
        next_row[expert] = first;
        first = round_up(end, TILE_ROWS);
    }
    *routing->block_count = blocks;
    for (int at = 0; at < assignments; at++) {
        const int expert = routing->rows[at];
        const bool is_held = expert >= routing->first_held && expert < routing->end_held;
        routing->rows[at] = is_held ? next_row[expert]++ : NO_ROW;
    }
}

KERNEL(moe_sort, Routing, count_one, run_sort);

// Moves rows between the order of the tokens and that of the experts.
STRUCT(MoeMove,
    Routing routing;
    Activation tokens, sorted;
    int32_t is_weighted;
    // For moe_gather only:
    int32_t adds_to_tokens;
    float scale;
);

static void run_scatter(const MoeMove *move, int token, int thread) {
    const Routing *routing = &move->routing;
    for (int at = token * routing->active; at < (token + 1) * routing->active; at++) {
        if (routing->rows[at] == NO_ROW) continue;
        const float weight = move->is_weighted ? routing->weights[at] : 1;
        copy_row(&move->tokens, token, &move->sorted, routing->rows[at], weight);
    }
}

static void run_gather(const MoeMove *move, int token, int thread) {
    const Routing *routing = &move->routing;
    const int width = move->tokens.width;
    float *out = float_row(&move->tokens, token);
    if (!move->adds_to_tokens) memset(out, 0, round_up(width, LANES) * sizeof(float));
    for (int at = token * routing->active; at < (token + 1) * routing->active; at++) {
        if (routing->rows[at] == NO_ROW) continue;
        const float *in = float_row(&move->sorted, routing->rows[at]);
        const Vec weight = vec_splat((move->is_weighted ? routing->weights[at] : 1) * move->scale);
        for (int column = 0; column < width; column += LANES)
            vec_store(out + column, vec_fma(vec_load(in + column), weight, vec_load(out + column)));
    }
}

KERNEL(moe_scatter, MoeMove, COUNT_TOKENS, run_scatter);
KERNEL(moe_gather, MoeMove, COUNT_TOKENS, run_gather);
