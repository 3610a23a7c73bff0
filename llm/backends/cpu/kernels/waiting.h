// What the pool and the ranks share when they wait for others.
#pragma once

#include <sched.h>
#include <stdbool.h>
#include <time.h>

#include "abi.h"

#if defined(__SSE2__)
#include <emmintrin.h>
static inline void relax(void) { _mm_pause(); }
#else
static inline void relax(void) {}
#endif

enum { SPINS_PER_YIELD = 64 };
// Long enough to bridge the Python between two steps.
static const double SPIN_SECONDS = 2e-3;

static inline double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

// Python and the clients share these cores, so a spinning thread keeps offering its own.
static inline bool spin(unsigned spins) {
    relax();
    return spins % SPINS_PER_YIELD == 0 && sched_yield() == 0;
}

// Whether nobody waits for the step any more.
static inline bool is_abandoned(const Step *step) {
    for (int c = 0; c < step->chunk_count; c++)
        if (!step->abandoned[step->chunks[c].slot]) return false;
    return true;
}
