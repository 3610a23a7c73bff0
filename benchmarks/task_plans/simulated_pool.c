// The real pool's dealing and stealing, on simulated cores.
//
// Each worker is a coroutine with a clock, and the one whose clock is earliest runs. A task moves
// its worker's clock on by its size. All else takes no time.
#include <sched.h>
#include <ucontext.h>

static int wait_for_another(void);
#define sched_yield wait_for_another

#include "runtime.c"

typedef struct {
    ucontext_t context;
    int64_t clock, work;
    bool has_ended;
    char stack[64 << 10];
} Core;

typedef struct {
    int count;
    const int64_t *sizes;
} Tasks;

static ThreadPool *simulated;
static Core *cores;
static ucontext_t scheduler;

// The first of the earliest cores from `first` on, or NULL if all have ended.
static Core *earliest_core(int first) {
    Core *earliest = NULL;
    for (Core *core = cores + first; core < cores + simulated->size; core++)
        if (!core->has_ended && (!earliest || core->clock < earliest->clock)) earliest = core;
    return earliest;
}

// Only the caller spins, and nothing changes for it until another core has run.
static int wait_for_another(void) {
    const Core *other = earliest_core(1);
    if (other) cores->clock = other->clock + 1;
    return swapcontext(&cores->context, &scheduler);
}

static int count_given(const Tasks *tasks) { return tasks->count; }

static void pass_time(const Tasks *tasks, int task, int thread) {
    cores[thread].clock += tasks->sizes[task];
    cores[thread].work += tasks->sizes[task];
    swapcontext(&cores[thread].context, &scheduler);
}

KERNEL(pass_time, Tasks, count_given, pass_time);

static Tasks given;

static void run_core(int index) {
    Worker *self = &simulated->workers[index];
    if (index == 0) {
        run_call(simulated, &(Call){&pass_time_kernel, &given});
    } else if (is_needed(self)) {
        deal_if_undealt(simulated, self->group);
        work(self);
    }
    cores[index].has_ended = true;
}

// The work of the thread that does the most, among equal threads on one NUMA node.
EXPORT int64_t longest_work(int threads, int count, const int64_t *sizes) {
    const Domain domain = {.workers = threads, .speed = 1};
    given = (Tasks){count, sizes};
    simulated = lay_out_pool(&domain, 1);
    cores = calloc(threads, sizeof(Core));
    if (!simulated || !cores) abort();
    for (int index = 0; index < threads; index++) {
        ucontext_t *context = &cores[index].context;
        getcontext(context);
        context->uc_stack = (stack_t){.ss_sp = cores[index].stack, .ss_size = sizeof cores->stack};
        context->uc_link = &scheduler;
        makecontext(context, (void (*)(void))run_core, 1, index);
    }
    for (Core *core; (core = earliest_core(0));) swapcontext(&scheduler, &core->context);
    int64_t longest = 0;
    for (Core *core = cores; core < cores + threads; core++)
        if (core->work > longest) longest = core->work;
    free(cores);
    free(simulated);
    return longest;
}

EXPORT int count_call_tasks(const Kernel *kernel, const void *arguments) {
    return kernel->count_tasks(arguments);
}
