// Runs lists of kernel calls on a pool of threads, of which the caller is the first.
//
// A call's tasks are dealt out in contiguous shares, so each thread streams through its own part
// of the weights. A thread that runs out takes tasks from the back of the others' shares, and
// the call ends when its tasks are done: nobody waits for a thread that has lost its core.
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "abi.h"

#if defined(__SSE2__)
#include <emmintrin.h>
// Denormal numbers, which softmax makes often, are very slow on some x86 processors.
static unsigned flush_denormals(void) {
    unsigned mode = _mm_getcsr();
    _mm_setcsr(mode | 0x8040);
    return mode;
}
static void restore_float_mode(unsigned mode) { _mm_setcsr(mode); }
static void relax(void) { _mm_pause(); }
#else
static unsigned flush_denormals(void) { return 0; }
static void restore_float_mode(unsigned mode) {}
static void relax(void) {}
#endif

enum { SPINS_PER_YIELD = 64, STACK_BYTES = 2 << 20 };
// Long enough to bridge the Python between two steps.
static const double SPIN_SECONDS = 2e-3;

typedef struct ThreadPool ThreadPool;

typedef struct {
    _Alignas(64) _Atomic uint64_t share;  // First task in the low half, end in the high half.
    ThreadPool *pool;
    pthread_t thread;
} Worker;

struct ThreadPool {
    int size;
    const Call *call;  // Read only by a thread that holds one of its tasks.
    _Alignas(64) atomic_int unfinished;
    _Alignas(64) atomic_uint round;  // Grows with each call.
    atomic_int sleepers;
    atomic_bool closing;
    pthread_mutex_t lock;
    pthread_cond_t wake;
    Worker workers[];
};

static int claim(Worker *worker, bool from_front) {
    uint64_t share = atomic_load(&worker->share);
    while ((uint32_t)share < share >> 32) {
        uint64_t rest = from_front ? share + 1 : share - (1ull << 32);
        if (atomic_compare_exchange_weak(&worker->share, &share, rest))
            return from_front ? (uint32_t)share : rest >> 32;
    }
    return -1;
}

static void work(ThreadPool *pool, int self) {
    for (int offset = 0; offset < pool->size; offset++) {
        Worker *worker = &pool->workers[(self + offset) % pool->size];
        int done = 0;
        for (int task; (task = claim(worker, offset == 0)) >= 0; done++)
            pool->call->kernel->run_task(pool->call->arguments, task, self);
        if (done) atomic_fetch_sub(&pool->unfinished, done);
    }
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

// Python and the clients share these cores, so a spinning thread keeps offering its own.
static bool spin(unsigned spins) {
    relax();
    return spins % SPINS_PER_YIELD == 0 && sched_yield() == 0;
}

static void await_next_round(ThreadPool *pool, unsigned seen) {
    double deadline = now() + SPIN_SECONDS;
    for (unsigned spins = 1; atomic_load(&pool->round) == seen; spins++) {
        if (!spin(spins) || now() < deadline) continue;
        pthread_mutex_lock(&pool->lock);
        atomic_fetch_add(&pool->sleepers, 1);
        while (atomic_load(&pool->round) == seen) pthread_cond_wait(&pool->wake, &pool->lock);
        atomic_fetch_sub(&pool->sleepers, 1);
        pthread_mutex_unlock(&pool->lock);
    }
}

static void start_round(ThreadPool *pool) {
    atomic_fetch_add(&pool->round, 1);
    if (!atomic_load(&pool->sleepers)) return;
    pthread_mutex_lock(&pool->lock);
    pthread_cond_broadcast(&pool->wake);
    pthread_mutex_unlock(&pool->lock);
}

static void *serve(void *argument) {
    Worker *self = argument;
    ThreadPool *pool = self->pool;
    flush_denormals();
    for (;;) {
        unsigned seen = atomic_load(&pool->round);
        if (atomic_load(&pool->closing)) return NULL;
        work(pool, self - pool->workers);
        await_next_round(pool, seen);
    }
}

static void run_call(ThreadPool *pool, const Call *call) {
    uint64_t tasks = call->kernel->count_tasks(call->arguments);
    if (tasks <= 1) {
        if (tasks) call->kernel->run_task(call->arguments, 0, 0);
        return;
    }
    pool->call = call;
    atomic_store(&pool->unfinished, tasks);
    for (int w = 0; w < pool->size; w++) {
        uint64_t first = tasks * w / pool->size, end = tasks * (w + 1) / pool->size;
        atomic_store_explicit(&pool->workers[w].share, first | end << 32, memory_order_release);
    }
    start_round(pool);
    work(pool, 0);
    for (unsigned spins = 1; atomic_load(&pool->unfinished); spins++) spin(spins);
}

static bool is_abandoned(const Step *step) {
    if (!step) return false;
    for (int c = 0; c < step->chunk_count; c++)
        if (!step->abandoned[step->chunks[c].slot]) return false;
    return true;
}

// Stops early if there is a step, and nobody waits for it any more.
EXPORT void run_calls(ThreadPool *pool, const Call *calls, int count, const Step *step) {
    unsigned mode = flush_denormals();
    for (int at = 0; at < count && !is_abandoned(step); at++) run_call(pool, calls + at);
    restore_float_mode(mode);
}

EXPORT void close_pool(ThreadPool *pool) {
    atomic_store(&pool->closing, true);
    start_round(pool);
    for (int w = 1; w < pool->size; w++) pthread_join(pool->workers[w].thread, NULL);
    pthread_mutex_destroy(&pool->lock);
    pthread_cond_destroy(&pool->wake);
    free(pool);
}

// NULL if the threads cannot be had.
EXPORT ThreadPool *open_pool(int size) {
    size_t bytes = sizeof(ThreadPool) + size * sizeof(Worker);
    ThreadPool *pool = aligned_alloc(_Alignof(ThreadPool), bytes);
    if (!pool) return NULL;
    memset(pool, 0, bytes);
    pool->size = size;
    pthread_mutex_init(&pool->lock, NULL);
    pthread_cond_init(&pool->wake, NULL);
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    int started = 1;
    for (; started < size; started++) {
        Worker *worker = &pool->workers[started];
        worker->pool = pool;
        if (pthread_create(&worker->thread, &attributes, serve, worker)) break;
    }
    pthread_attr_destroy(&attributes);
    if (started == size) return pool;
    pool->size = started;
    close_pool(pool);
    return NULL;
}
