// Runs lists of ops on a team of threads, of which the caller is the first.
//
// An op's tasks are dealt out in contiguous shares, so each thread streams through its own part
// of the weights. A thread that runs out takes tasks from the back of the others' shares, and
// the op ends when its tasks are done: nobody waits for a thread that has lost its core.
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

typedef struct Team Team;

typedef struct {
    _Alignas(64) _Atomic uint64_t share;  // First task in the low half, end in the high half.
    Team *team;
    pthread_t thread;
} Member;

struct Team {
    int size;
    const Op *op;  // Read only by a thread that holds one of its tasks.
    _Alignas(64) atomic_int unfinished;
    _Alignas(64) atomic_uint round;  // Grows with each op.
    atomic_int sleepers;
    atomic_bool closing;
    pthread_mutex_t lock;
    pthread_cond_t wake;
    Member members[];
};

static int claim(Member *member, bool from_front) {
    uint64_t share = atomic_load(&member->share);
    while ((uint32_t)share < share >> 32) {
        uint64_t rest = from_front ? share + 1 : share - (1ull << 32);
        if (atomic_compare_exchange_weak(&member->share, &share, rest))
            return from_front ? (uint32_t)share : rest >> 32;
    }
    return -1;
}

static void work(Team *team, int self) {
    for (int offset = 0; offset < team->size; offset++) {
        Member *member = &team->members[(self + offset) % team->size];
        int done = 0;
        for (int task; (task = claim(member, offset == 0)) >= 0; done++)
            team->op->kernel->run_task(team->op, task, self);
        if (done) atomic_fetch_sub(&team->unfinished, done);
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

static void await_next_round(Team *team, unsigned seen) {
    double deadline = now() + SPIN_SECONDS;
    for (unsigned spins = 1; atomic_load(&team->round) == seen; spins++) {
        if (!spin(spins) || now() < deadline) continue;
        pthread_mutex_lock(&team->lock);
        atomic_fetch_add(&team->sleepers, 1);
        while (atomic_load(&team->round) == seen) pthread_cond_wait(&team->wake, &team->lock);
        atomic_fetch_sub(&team->sleepers, 1);
        pthread_mutex_unlock(&team->lock);
    }
}

static void start_round(Team *team) {
    atomic_fetch_add(&team->round, 1);
    if (!atomic_load(&team->sleepers)) return;
    pthread_mutex_lock(&team->lock);
    pthread_cond_broadcast(&team->wake);
    pthread_mutex_unlock(&team->lock);
}

static void *serve(void *argument) {
    Member *self = argument;
    Team *team = self->team;
    flush_denormals();
    for (;;) {
        unsigned seen = atomic_load(&team->round);
        if (atomic_load(&team->closing)) return NULL;
        work(team, self - team->members);
        await_next_round(team, seen);
    }
}

static void run_op(Team *team, const Op *op) {
    uint64_t tasks = op->kernel->count_tasks(op);
    if (tasks <= 1) {
        if (tasks) op->kernel->run_task(op, 0, 0);
        return;
    }
    team->op = op;
    atomic_store(&team->unfinished, tasks);
    for (int m = 0; m < team->size; m++) {
        uint64_t first = tasks * m / team->size, end = tasks * (m + 1) / team->size;
        atomic_store_explicit(&team->members[m].share, first | end << 32, memory_order_release);
    }
    start_round(team);
    work(team, 0);
    for (unsigned spins = 1; atomic_load(&team->unfinished); spins++) spin(spins);
}

static bool is_abandoned(const Step *step) {
    if (!step) return false;
    for (int c = 0; c < step->chunk_count; c++)
        if (!step->abandoned[step->chunks[c].row]) return false;
    return true;
}

EXPORT void run_ops(Team *team, const Op *ops, int count) {
    unsigned mode = flush_denormals();
    for (const Op *op = ops; op < ops + count && !is_abandoned(op->step); op++) run_op(team, op);
    restore_float_mode(mode);
}

EXPORT void close_team(Team *team) {
    atomic_store(&team->closing, true);
    start_round(team);
    for (int m = 1; m < team->size; m++) pthread_join(team->members[m].thread, NULL);
    pthread_mutex_destroy(&team->lock);
    pthread_cond_destroy(&team->wake);
    free(team);
}

// NULL if the threads cannot be had.
EXPORT Team *open_team(int size) {
    size_t bytes = sizeof(Team) + size * sizeof(Member);
    Team *team = aligned_alloc(_Alignof(Team), bytes);
    if (!team) return NULL;
    memset(team, 0, bytes);
    team->size = size;
    pthread_mutex_init(&team->lock, NULL);
    pthread_cond_init(&team->wake, NULL);
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    int started = 1;
    for (; started < size; started++) {
        Member *member = &team->members[started];
        member->team = team;
        if (pthread_create(&member->thread, &attributes, serve, member)) break;
    }
    pthread_attr_destroy(&attributes);
    if (started == size) return team;
    team->size = started;
    close_team(team);
    return NULL;
}
