// Runs some of another call's tasks, so that a long call can give up the device between pieces.
#include "abi.h"

STRUCT(TaskRange, Call call; int32_t first, count;);

static int count_tasks(const TaskRange *range) { return range->count; }

static void run_task(const TaskRange *range, int task, int thread) {
    range->call.kernel->run_task(range->call.arguments, range->first + task, thread);
}

KERNEL(task_range, TaskRange, count_tasks, run_task);

EXPORT int tasks_of(const Call *call) { return call->kernel->count_tasks(call->arguments); }
