// Loops that do nothing but read memory or multiply, to find the machine's limits.
// A task is one thread's share.
#include "quantized.h"

enum { STREAMS = 4, CHAINS = 12 };

STRUCT(Probe, int32_t threads, amount; const char *memory; uint32_t *sink;);

static int count_threads(const Probe *probe) { return probe->threads; }

// Reads `amount` KiB.
static void run_read(const Probe *probe, int task, int thread) {
    const size_t share = (size_t)probe->amount << 10, stride = share / STREAMS;
    const char *start = probe->memory + task * share;
    Bits sum = {0};
    for (size_t at = 0; at < stride; at += PAIR_BYTES)
        UNROLLED for (int stream = 0; stream < STREAMS; stream++) {
            const char *from = start + stream * stride + at;
            prefetch_two_vectors(from + 4096);
            sum ^= (Bits)vec_load(from) ^ (Bits)vec_load(from + sizeof(Vec));
        }
    probe->sink[task] = vec_sum((Vec)sum);
}

// Hides a value from the compiler, which would otherwise fold the loop.
#if defined(__x86_64__)
#define OPAQUE(vector) __asm__ volatile("" : "+v"(vector))
#elif defined(__aarch64__)
#define OPAQUE(vector) __asm__ volatile("" : "+w"(vector))
#else
#define OPAQUE(vector) __asm__ volatile("" : "+m"(vector))
#endif

// Makes `amount` thousand multiplications, or a few less.
#if defined(__AMX_TILE__)
#define PEAK(name, add, depth)                                                               \
    static void name(const Probe *probe, int task, int thread) {                            \
        for (long n = probe->amount * 1000l / (4 * AMX_ROWS * LANES * depth); n; n--) {     \
            add(0, 4, 6);                                                                   \
            add(1, 4, 7);                                                                   \
            add(2, 5, 6);                                                                   \
            add(3, 5, 7);                                                                   \
        }                                                                                   \
    }

PEAK(run_bf16, AMX_ADD_PRODUCTS, STRIP)
PEAK(run_int8, AMX_ADD_DOTS, SEGMENT)
#else
#define PEAK(name, Type, add, multiplications)                                           \
    static void name(const Probe *probe, int task, int thread) {                        \
        Type sums[CHAINS] = {0}, factor = {0};                                          \
        for (long n = probe->amount * 1000l / (CHAINS * multiplications); n; n--)       \
            UNROLLED for (int chain = 0; chain < CHAINS; chain++) {                     \
                OPAQUE(factor);                                                         \
                sums[chain] = add(sums[chain], factor, factor);                         \
                OPAQUE(sums[chain]);                                                    \
            }                                                                           \
    }

PEAK(run_bf16, Vec, add_products, 2 * LANES / PARTS)
PEAK(run_int8, Ints, add_dots, QUAD * LANES)
#endif

KERNEL(probe_read, Probe, count_threads, run_read);
KERNEL(probe_bf16, Probe, count_threads, run_bf16);
KERNEL(probe_int8, Probe, count_threads, run_int8);
