// Loops that do nothing but read memory or multiply, to find the machine's limits.
// A task is one thread's share.
#include "quantized.h"

enum { STREAMS = 4, CHAINS = 12 };

static int count_threads(const Op *op) { return *op->rows; }

// Reads `input_width` KiB.
static void run_read(const Op *op, int task, int thread) {
    const size_t share = (size_t)op->input_width << 10, stride = share / STREAMS;
    const char *start = (const char *)op->input + task * share;
    Bits sum = {0};
    for (size_t at = 0; at < stride; at += PAIR_BYTES)
        UNROLLED for (int stream = 0; stream < STREAMS; stream++) {
            const char *from = start + stream * stride + at;
            prefetch_two_vectors(from + 4096);
            sum ^= (Bits)vec_load(from) ^ (Bits)vec_load(from + sizeof(Vec));
        }
    ((uint32_t *)op->output)[task] = vec_sum((Vec)sum);
}

// Hides a value from the compiler, which would otherwise fold the loop.
#if defined(__x86_64__)
#define OPAQUE(vector) __asm__ volatile("" : "+v"(vector))
#elif defined(__aarch64__)
#define OPAQUE(vector) __asm__ volatile("" : "+w"(vector))
#else
#define OPAQUE(vector) __asm__ volatile("" : "+m"(vector))
#endif

// Makes `input_width` thousand multiplications, or a few less.
#define PEAK(name, Type, add, multiplications)                                           \
    static void name(const Op *op, int task, int thread) {                              \
        Type sums[CHAINS] = {0}, factor = {0};                                          \
        for (long n = op->input_width * 1000l / (CHAINS * multiplications); n; n--)     \
            UNROLLED for (int chain = 0; chain < CHAINS; chain++) {                     \
                OPAQUE(factor);                                                         \
                sums[chain] = add(sums[chain], factor, factor);                         \
                OPAQUE(sums[chain]);                                                    \
            }                                                                           \
    }

PEAK(run_bf16, Vec, add_products, 2 * LANES / PARTS)
PEAK(run_int8, Ints, add_dots, QUAD * LANES / QUAD_PARTS)

EXPORT const Kernel probe_read = {count_threads, run_read};
EXPORT const Kernel probe_bf16 = {count_threads, run_bf16};
EXPORT const Kernel probe_int8 = {count_threads, run_int8};
