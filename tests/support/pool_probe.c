// The thread pool, with counts of what it does and a kernel that records who ran each task.
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/syscall.h>
#include <unistd.h>

static atomic_int signals, frozen;
static atomic_bool is_freezing;
#define pthread_cond_signal(condition) (signals++, pthread_cond_signal(condition))

#include "runtime.c"

// It is built with -finstrument-functions, which calls these around every function.
static atomic_int claims;
__attribute__((no_instrument_function)) void __cyg_profile_func_enter(void *function, void *site) {
    if (function == (void *)claim) atomic_fetch_add_explicit(&claims, 1, memory_order_relaxed);
}
__attribute__((no_instrument_function)) void __cyg_profile_func_exit(void *function, void *site) {}

EXPORT int take_claims(void) { return atomic_exchange(&claims, 0); }
EXPORT int take_signals(void) { return atomic_exchange(&signals, 0); }

EXPORT int count_sleepers(ThreadPool *pool) {
    int count = 0;
    for (Worker *worker = pool->workers; worker < pool->workers + pool->size; worker++) {
        pthread_mutex_lock(&worker->lock);
        count += worker->is_asleep;
        pthread_mutex_unlock(&worker->lock);
    }
    return count;
}

// Does what one worker does when it runs out, in a call whose last tasks are all under way.
EXPORT void look_for_tasks(ThreadPool *pool, int worker) {
    for (int g = 0; g < pool->group_count; g++) pool->groups[g].unfinished = 1;
    work(&pool->workers[worker]);
    for (int g = 0; g < pool->group_count; g++) pool->groups[g].unfinished = 0;
}

EXPORT int first_task(ThreadPool *pool, int worker, int tasks) {
    return share_of(pool, (Range){worker, worker + 1}, tasks).first;
}

// The first worker of the nth group that a worker would help.
EXPORT int nth_neighbour(ThreadPool *pool, int worker, int nth) {
    return neighbour(&pool->workers[worker], nth)->workers.first;
}

// Takes the cores from all sleeping workers: they can be woken, but not run.
static void freeze(int signal) {
    for (frozen++; is_freezing;) usleep(1000);
    frozen--;
}

EXPORT void set_frozen(ThreadPool *pool, bool freezes) {
    static struct sigaction before;
    is_freezing = freezes;
    if (freezes) sigaction(SIGUSR2, &(struct sigaction){.sa_handler = freeze}, &before);
    for (int w = 1; freezes && w < pool->size; w++) pthread_kill(pool->workers[w].thread, SIGUSR2);
    while (frozen != (freezes ? pool->size - 1 : 0)) usleep(1000);
    if (!freezes) sigaction(SIGUSR2, &before, NULL);
}

// Each task waits until `together` tasks have started. The arrays are by task.
STRUCT(Record, int32_t tasks, together, started; int32_t *runs, *threads, *thread_ids;);

static int count_recorded(const Record *record) { return record->tasks; }

static void run_record(const Record *record, int task, int thread) {
    record->runs[task]++;
    record->threads[task] = thread;
    if (!record->together) return;
    record->thread_ids[task] = syscall(SYS_gettid);
    atomic_int *started = (atomic_int *)&record->started;
    for (++*started; *started < record->together;) usleep(200);
}

KERNEL(record, Record, count_recorded, run_record);
