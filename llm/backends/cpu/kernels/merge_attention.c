// Merges the partials of the chunks whose spans had tasks of their own. A task is one query.
#include "attention_partials.h"

static int count_tasks(const Attention *attention) {
    return count_all_tasks(attention, count_merge_tasks);
}

static void run_merge(const Attention *attention, int index, int thread) {
    const ChunkPlan plan = locate_chunk(attention, &index, count_merge_tasks);
    const int kv_head = index / plan.queries, query = index % plan.queries;
    const int in_chunk = query / group_size(attention), position = plan.chunk->start + in_chunk;
    const int last = last_visible(attention, plan.first_token + in_chunk, position) / SPAN;
    const int first = first_visible(attention, position) / SPAN;
    Softmax total = {0};
    float sums[MAX_HEAD_DIM] __attribute__((aligned(64)));
    for (int span = first; span <= last; span++) {
        const Softmax *partial = partial_at(attention, &plan, kv_head, query, span);
        merge_partial(&total, sums, partial, (const float *)(partial + 1),
                      padded_value_dim(attention), span == first);
    }
    store_result(attention, &plan, kv_head, query, &total, sums);
}

KERNEL(merge_attention, Attention, count_tasks, run_merge);
