// Asks Linux to keep threads and memory on NUMA nodes. Refusals cost only speed, and are ignored.
#include "placement.h"

#include <stdbool.h>

#if defined(__linux__)
#include <sys/syscall.h>
#include <unistd.h>

// Linux's own limits, and its memory policies. Their header comes only with libnuma.
enum { MAX_CPUS = 8192, MAX_NODES = 1024 };
enum { POLICY_DEFAULT = 0, POLICY_PREFERRED = 1, POLICY_INTERLEAVE = 3 };

void pin_thread(const Domain *domain) {
    if (domain->mask_bytes) syscall(SYS_sched_setaffinity, 0, domain->mask_bytes, domain->mask);
}

static bool is_inside(const Domain *domain) {
    unsigned cpu = 0;
    syscall(SYS_getcpu, &cpu, NULL, NULL);
    return cpu / 8 < (unsigned)domain->mask_bytes && domain->mask[cpu / 8] >> cpu % 8 & 1;
}

void move_thread(const Domain *domain) {
    uint8_t before[MAX_CPUS / 8];
    if (!domain->mask_bytes || is_inside(domain)) return;
    const long bytes = syscall(SYS_sched_getaffinity, 0, sizeof before, before);
    if (bytes < 0) return;
    pin_thread(domain);
    syscall(SYS_sched_setaffinity, 0, bytes, before);
}

// Pages that are touched later go to the one node while it has room, or in turn to several.
EXPORT void place_memory(void *start, size_t bytes, const int32_t *nodes, int count) {
    int policy = POLICY_DEFAULT;
    syscall(SYS_get_mempolicy, &policy, NULL, 0UL, NULL, 0UL);
    if (policy != POLICY_DEFAULT) return;  // The operator has chosen one, with numactl.
    uint64_t mask[MAX_NODES / 64] = {0};
    for (int at = 0; at < count; at++) mask[nodes[at] / 64] |= 1ull << nodes[at] % 64;
    const long mode = count > 1 ? POLICY_INTERLEAVE : POLICY_PREFERRED;
    syscall(SYS_mbind, start, bytes, mode, mask, MAX_NODES + 1UL, 0UL);
}
#else
void pin_thread(const Domain *domain) {}
void move_thread(const Domain *domain) {}
EXPORT void place_memory(void *start, size_t bytes, const int32_t *nodes, int count) {}
#endif
