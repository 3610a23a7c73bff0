// Runs lists of kernel calls on a pool of threads, of which the caller is the first.
//
// A call's tasks are dealt out in contiguous shares, so each thread streams through its own part
// of the weights. Workers form small groups, each with its own counters, so that no cache line is
// written by many threads. The caller posts a call to each group, and the first member to see it
// deals the group's shares and wakes those who got one.
//
// A thread that runs out takes tasks from the back of its group's shares, then from one other
// group, and goes further only while it finds some. The call ends when its tasks are done, and the
// caller helps any group that is late. So a thread that loses its core between calls delays nobody.
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#include "amx.h"
#include "placement.h"
#include "waiting.h"

#if defined(__SSE2__)
#include <emmintrin.h>
static unsigned set_arithmetic_state(void) {
#if defined(__AMX_TILE__)
    configure_amx();
#endif
    // Denormal numbers, which softmax makes often, are very slow on some x86 processors.
    unsigned mode = _mm_getcsr();
    _mm_setcsr(mode | 0x8040);
    return mode;
}
static void restore_arithmetic_state(unsigned mode) { _mm_setcsr(mode); }
#else
static unsigned set_arithmetic_state(void) { return 0; }
static void restore_arithmetic_state(unsigned mode) {}
#endif

// Processors fetch cache lines in pairs, so what different threads write lies two lines apart.
enum { STACK_BYTES = 2 << 20, GROUP_WORKERS = 8, APART = 128 };

typedef struct ThreadPool ThreadPool;

typedef struct {
    int first, end;
} Range;

typedef struct {
    Range workers;
    Range node_groups;  // All groups of its NUMA node.
    const Domain *domain;
    _Alignas(APART) atomic_uint undealt;  // The call's number of tasks, until someone deals them.
    _Alignas(APART) atomic_int unfinished;
} Group;

typedef struct {
    ThreadPool *pool;
    Group *group;
    pthread_t thread;
    int index;
    Range portion;  // Its part of the pool's total speed.
    _Alignas(APART) _Atomic uint64_t share;  // First task in the low half, end in the high half.
    _Alignas(APART) atomic_bool is_asleep;
    pthread_mutex_t lock;
    pthread_cond_t wake;
} Worker;

struct ThreadPool {
    int size, group_count, total_speed;
    Group *groups;
    Worker *workers;
    atomic_bool closing;
    _Alignas(APART) const Call *call;  // Read only by a thread that holds one of its tasks.
};

// The tasks of some consecutive workers. With equal speeds, worker w starts at tasks * w / size.
static Range share_of(const ThreadPool *pool, Range workers, uint64_t tasks) {
    // With too few tasks for all, rounding up gives the first to the caller, who is surely awake.
    const uint64_t total = pool->total_speed;
    const uint64_t rounding = tasks < (uint64_t)pool->size ? total - 1 : 0;
    return (Range){(tasks * pool->workers[workers.first].portion.first + rounding) / total,
                   (tasks * pool->workers[workers.end - 1].portion.end + rounding) / total};
}

static bool is_empty(Range range) { return range.first == range.end; }

static bool has_tasks(const Worker *worker) {
    const uint64_t share = atomic_load(&worker->share);
    return (uint32_t)share < share >> 32;
}

static void wake(Worker *worker) {
    pthread_mutex_lock(&worker->lock);
    atomic_store(&worker->is_asleep, false);
    pthread_mutex_unlock(&worker->lock);
    pthread_cond_signal(&worker->wake);
}

// A worker that is just falling asleep may be missed. Then others do its share of this one call.
static void deal(ThreadPool *pool, const Group *group, unsigned tasks) {
    for (int w = group->workers.first; w < group->workers.end; w++) {
        const Range share = share_of(pool, (Range){w, w + 1}, tasks);
        // The call may have ended once its last task is out, so empty shares are not written.
        if (is_empty(share)) continue;
        const uint64_t packed = share.first | (uint64_t)share.end << 32;
        atomic_store_explicit(&pool->workers[w].share, packed, memory_order_release);
    }
    for (int w = group->workers.first; w < group->workers.end; w++)
        if (atomic_load(&pool->workers[w].is_asleep) && has_tasks(&pool->workers[w]))
            wake(&pool->workers[w]);
}

static void deal_if_undealt(ThreadPool *pool, Group *group) {
    const unsigned tasks = atomic_load(&group->undealt) ? atomic_exchange(&group->undealt, 0) : 0;
    if (tasks) deal(pool, group, tasks);
}

static int claim(Worker *worker, bool from_front) {
    uint64_t share = atomic_load(&worker->share);
    while ((uint32_t)share < share >> 32) {
        uint64_t rest = from_front ? share + 1 : share - (1ull << 32);
        if (atomic_compare_exchange_weak(&worker->share, &share, rest))
            return from_front ? (uint32_t)share : rest >> 32;
    }
    return -1;
}

// Runs what is left of one share. Returns whether that was any task.
static bool drain(Worker *self, Worker *owner) {
    const ThreadPool *pool = self->pool;
    const bool is_own = owner == self;
    int done = 0;
    // A thief that has a share again has slipped into the next call, and goes back to its own.
    for (int task; (is_own || !has_tasks(self)) && (task = claim(owner, is_own)) >= 0; done++)
        pool->call->kernel->run_task(pool->call->arguments, task, self->index);
    if (done) atomic_fetch_sub(&owner->group->unfinished, done);
    return done;
}

// Steals from a group's other members. Returns whether it got any task.
static bool help(Worker *self, Group *group) {
    if (!atomic_load(&group->unfinished)) return false;
    deal_if_undealt(self->pool, group);
    const int first = group->workers.first, count = group->workers.end - first;
    bool has_helped = false;
    for (int offset = 0; offset < count; offset++) {
        // Each thief starts at another member.
        Worker *owner = &self->pool->workers[first + (self->index + offset) % count];
        if (owner != self) has_helped |= drain(self, owner);
    }
    return has_helped;
}

// The nth other group that a worker tries: those of its node first, and each member its own way.
static Group *neighbour(const Worker *self, int nth) {
    const ThreadPool *pool = self->pool;
    const Range node = self->group->node_groups;
    const int own = self->group - pool->groups, member = self->index - self->group->workers.first;
    const int near = node.end - node.first - 1, far = pool->group_count - 1 - near;
    if (nth >= near)
        return &pool->groups[(node.end + (self->index + nth) % far) % pool->group_count];
    return &pool->groups[node.first + (own - node.first + 1 + (member + nth) % near) % (near + 1)];
}

static void work(Worker *self) {
    drain(self, self);
    help(self, self->group);
    for (int nth = 0; nth < self->pool->group_count - 1; nth++)
        if (!help(self, neighbour(self, nth))) return;
}

static bool is_needed(const Worker *self) {
    return has_tasks(self) || atomic_load(&self->group->undealt) ||
           atomic_load(&self->pool->closing);
}

static void sleep_until_woken(Worker *self) {
    pthread_mutex_lock(&self->lock);
    atomic_store(&self->is_asleep, true);
    if (is_needed(self)) atomic_store(&self->is_asleep, false);
    while (atomic_load(&self->is_asleep)) pthread_cond_wait(&self->wake, &self->lock);
    pthread_mutex_unlock(&self->lock);
}

static void await_tasks(Worker *self) {
    const double deadline = now() + SPIN_SECONDS;
    for (unsigned spins = 1; !is_needed(self); spins++)
        if (spin(spins) && now() >= deadline) {
            sleep_until_woken(self);
            return;
        }
}

static void *serve(void *argument) {
    Worker *self = argument;
    pin_thread(self->group->domain);
    set_arithmetic_state();
    while (!atomic_load(&self->pool->closing)) {
        deal_if_undealt(self->pool, self->group);
        work(self);
        await_tasks(self);
    }
    return NULL;
}

// Hands a call to a group, and makes sure that one member with a share is awake to deal it.
static void post(ThreadPool *pool, Group *group, unsigned tasks) {
    const Range share = share_of(pool, group->workers, tasks);
    if (is_empty(share)) return;
    atomic_store_explicit(&group->unfinished, share.end - share.first, memory_order_release);
    if (group == pool->groups) {
        deal(pool, group, tasks);
        return;
    }
    atomic_store_explicit(&group->undealt, tasks, memory_order_release);
    int w = group->workers.first;
    while (is_empty(share_of(pool, (Range){w, w + 1}, tasks))) w++;
    if (atomic_load(&pool->workers[w].is_asleep)) wake(&pool->workers[w]);
}

static void run_call(ThreadPool *pool, const Call *call) {
    const int tasks = call->kernel->count_tasks(call->arguments);
    if (tasks <= 1) {
        if (tasks) call->kernel->run_task(call->arguments, 0, 0);
        return;
    }
    pool->call = call;
    Group *const end = pool->groups + pool->group_count;
    for (Group *group = pool->groups; group < end; group++) post(pool, group, tasks);
    work(pool->workers);
    for (Group *group = pool->groups; group < end; group++)
        for (unsigned spins = 1; atomic_load(&group->unfinished); spins++) {
            if (spins % SPINS_PER_YIELD == 0 && help(pool->workers, group)) continue;
            spin(spins);
        }
}

static bool should_stop(const Step *step) {
    return step && (step->has_ranks ? step->is_stopped : is_abandoned(step));
}

// Stops early if there is a step, and nobody waits for it any more.
EXPORT void run_calls(ThreadPool *pool, const Call *calls, int count, const Step *step) {
    // The caller is Python's thread. Threads that it starts would inherit a narrower affinity.
    move_thread(pool->groups->domain);
    unsigned mode = set_arithmetic_state();
    for (int at = 0; at < count && !should_stop(step); at++) {
        run_call(pool, calls + at);
        if (step && step->kernel_calls) ++*step->kernel_calls;
    }
    restore_arithmetic_state(mode);
}

// Only the workers before `started` have a thread.
static void stop_workers(ThreadPool *pool, int started) {
    atomic_store(&pool->closing, true);
    for (int w = 1; w < started; w++) wake(&pool->workers[w]);
    for (int w = 1; w < started; w++) pthread_join(pool->workers[w].thread, NULL);
    for (int w = 0; w < pool->size; w++) {
        pthread_mutex_destroy(&pool->workers[w].lock);
        pthread_cond_destroy(&pool->workers[w].wake);
    }
}

EXPORT void close_pool(ThreadPool *pool) {
    stop_workers(pool, pool->size);
    free(pool);
}

static int groups_in(const Domain *domain) {
    return (domain->workers + GROUP_WORKERS - 1) / GROUP_WORKERS;
}

// The pool, its groups and its workers are one zeroed allocation.
static ThreadPool *allocate_pool(const Domain *domains, int domain_count) {
    size_t groups = 0, workers = 0;
    for (int d = 0; d < domain_count; d++) {
        groups += groups_in(domains + d);
        workers += domains[d].workers;
    }
    const size_t bytes = sizeof(ThreadPool) + groups * sizeof(Group) + workers * sizeof(Worker);
    ThreadPool *pool = aligned_alloc(APART, bytes);
    if (!pool) return NULL;
    memset(pool, 0, bytes);
    pool->groups = (Group *)(pool + 1);
    pool->workers = (Worker *)(pool->groups + groups);
    return pool;
}

static void add_group(ThreadPool *pool, const Domain *domain, int members) {
    Group *group = &pool->groups[pool->group_count++];
    group->domain = domain;
    group->workers = (Range){pool->size, pool->size + members};
    const bool shares_node = group > pool->groups && group[-1].domain->node == domain->node;
    const Range node = {shares_node ? group[-1].node_groups.first : pool->group_count - 1,
                        pool->group_count};
    for (int g = node.first; g < node.end; g++) pool->groups[g].node_groups = node;
    for (; pool->size < group->workers.end; pool->size++, pool->total_speed += domain->speed) {
        Worker *worker = &pool->workers[pool->size];
        worker->pool = pool;
        worker->group = group;
        worker->index = pool->size;
        worker->portion = (Range){pool->total_speed, pool->total_speed + domain->speed};
        pthread_mutex_init(&worker->lock, NULL);
        pthread_cond_init(&worker->wake, NULL);
    }
}

// A pool whose workers have no threads yet.
static ThreadPool *lay_out_pool(const Domain *domains, int domain_count) {
    ThreadPool *pool = allocate_pool(domains, domain_count);
    if (!pool) return NULL;
    for (const Domain *domain = domains; domain < domains + domain_count; domain++)
        for (int g = 0, groups = groups_in(domain); g < groups; g++)
            add_group(pool, domain, (domain->workers + g) / groups);
    return pool;
}

// The domains, in the order of their nodes, must outlive the pool. NULL if threads cannot be had.
EXPORT ThreadPool *open_pool(const Domain *domains, int domain_count) {
    ThreadPool *pool = lay_out_pool(domains, domain_count);
    if (!pool) return NULL;
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    int started = 1;
    for (; started < pool->size; started++) {
        Worker *worker = &pool->workers[started];
        if (pthread_create(&worker->thread, &attributes, serve, worker)) break;
    }
    pthread_attr_destroy(&attributes);
    if (started == pool->size) return pool;
    stop_workers(pool, started);
    free(pool);
    return NULL;
}
