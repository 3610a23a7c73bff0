// Writes a query's result, once its partials are merged.
#pragma once

#include "attention_plan.h"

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
