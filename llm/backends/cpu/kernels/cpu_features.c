// Asked of the portable build, which is safe to load anywhere.
#include <stdbool.h>
#include <string.h>

#include "abi.h"

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>

// Bits of AT_HWCAP2, which older C libraries do not know by name.
enum { I8MM_AND_BF16 = 1 << 13 | 1 << 14 };
#elif defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>

// Older compilers do not know these features by name.
enum { AVX_VNNI = 1 << 4, AMX_BF16_TILE_AND_INT8 = 1 << 22 | 1 << 24 | 1 << 25 };
enum { REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };

static bool has_avx_vnni(void) {
    unsigned a, b, c, d;
    return __get_cpuid_count(7, 1, &a, &b, &c, &d) && a & AVX_VNNI;
}

// Linux lets a process use the matrix registers only once it has asked.
static bool may_use_amx(void) {
    unsigned a, b, c, d;
    if (!__get_cpuid_count(7, 0, &a, &b, &c, &d) || ~d & AMX_BF16_TILE_AND_INT8) return false;
#if defined(SYS_arch_prctl)
    return syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) == 0;
#else
    return false;
#endif
}
#endif

EXPORT bool cpu_runs(const char *instruction_set) {
#if defined(__x86_64__)
    __builtin_cpu_init();
    bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    bool avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
                  __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl");
    if (!strcmp(instruction_set, "avx2")) return avx2;
    if (!strcmp(instruction_set, "avx_vnni")) return avx2 && has_avx_vnni();
    if (!strcmp(instruction_set, "avx512")) return avx512;
    bool vnni = avx512 && __builtin_cpu_supports("avx512vnni");
    if (!strcmp(instruction_set, "avx512_vnni")) return vnni;
    bool bf16 = vnni && __builtin_cpu_supports("avx512bf16");
    if (!strcmp(instruction_set, "avx512_bf16")) return bf16;
    if (!strcmp(instruction_set, "amx")) return bf16 && may_use_amx();
#elif defined(__aarch64__) && defined(__linux__)
    bool neon = getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
    if (!strcmp(instruction_set, "neon")) return neon;
    bool i8mm = neon && (getauxval(AT_HWCAP2) & I8MM_AND_BF16) == I8MM_AND_BF16;
    if (!strcmp(instruction_set, "neon_i8mm")) return i8mm;
#endif
    return !strcmp(instruction_set, "portable");
}
