// Asked of the portable build, which is safe to load anywhere.
#include <stdbool.h>
#include <string.h>

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

#include "abi.h"

EXPORT bool cpu_runs(const char *instruction_set) {
#if defined(__x86_64__)
    __builtin_cpu_init();
    bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    bool avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
                  __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl");
    if (!strcmp(instruction_set, "avx2")) return avx2;
    if (!strcmp(instruction_set, "avx512")) return avx512;
    bool vnni = avx512 && __builtin_cpu_supports("avx512vnni");
    if (!strcmp(instruction_set, "avx512_vnni")) return vnni;
    if (!strcmp(instruction_set, "avx512_bf16"))
        return vnni && __builtin_cpu_supports("avx512bf16");
#elif defined(__aarch64__) && defined(__linux__)
    if (!strcmp(instruction_set, "neon")) return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#endif
    return !strcmp(instruction_set, "portable");
}
