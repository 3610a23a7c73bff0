// The sizes of attention's tasks, by its own plan.
#include "attention_plan.h"

// Fills in each task's multiplications: those of its queries with the keys that they see.
EXPORT void size_attention_tasks(const Attention *attention, int64_t *sizes) {
    const int dims = attention->kv.key_dim + attention->kv.value_dim;
    for (int index = 0; index < count_attention_tasks(attention); index++) {
        const Task task = locate_task(attention, index);
        sizes[index] = 0;
        for (int query = task.first_query; query < task.first_query + task.count; query++) {
            const int position = task.plan.chunk->start + query / group_size(attention);
            const int first = first_visible(attention, position);
            const int keys = min_int(position + 1, task.end_page * PAGE_TOKENS) -
                             max_int(first, task.first_page * PAGE_TOKENS);
            sizes[index] += max_int(0, keys) * dims;
        }
    }
}

// Fills in how many values each task merges.
EXPORT void size_merge_tasks(const Attention *attention, int64_t *sizes) {
    for (int task = 0; task < count_all_tasks(attention, count_merge_tasks); task++) {
        int index = task;
        const ChunkPlan plan = locate_chunk(attention, &index, count_merge_tasks);
        sizes[task] = plan.spans * padded_value_dim(attention);
    }
}
