// Merges the partials of a query, and writes its result.
#pragma once

#include "attention_plan.h"

// Adds a span's partial to a query's totals, or starts them with it.
INLINE void merge_partial(Softmax *total, float *restrict sums, const Softmax *partial,
                          const float *restrict partial_sums, int dim, bool is_first) {
    if (is_first) {
        *total = *partial;
        for (int at = 0; at < dim; at += LANES) vec_store(sums + at, vec_load(partial_sums + at));
        return;
    }
    const Vec before = vec_splat(total->largest), own = vec_splat(partial->largest);
    const Vec largest = vec_max(before, own);
    const Vec kept = vec_rough_exp2(before - largest), added = vec_rough_exp2(own - largest);
    for (int at = 0; at < dim; at += LANES)
        vec_store(sums + at,
                  vec_fma(vec_load(partial_sums + at), added, vec_load(sums + at) * kept));
    total->weights = vec_fma(partial->weights, added, total->weights * kept);
    total->largest = largest[0];
}

INLINE void store_result(const Attention *attention, const ChunkPlan *plan, int kv_head, int query,
                         const Softmax *softmax, const float *sums) {
    const Activation output = attention->output;
    const int dim = attention->kv.value_dim, group = group_size(attention);
    const int token = plan->first_token + query / group, head = kv_head * group + query % group;
    float total = vec_sum(softmax->weights);
    if (attention->sinks) total += exp2f(attention->sinks[head] * LOG2_E - softmax->largest);
    const float factor = 1 / total;
    for (int at = 0; at < dim; at += LANES)
        store_columns(&output, token, head * dim + at, vec_load(sums + at) * factor, dim - at);
}
