// A stand-in for the AMX instructions, after Intel's description of them, so that that build's
// code can be checked on a processor with plain AVX-512. It replaces the macros of amx.h.
#include "emulated_bf16.h"

#define __AMX_TILE__ 1
#define __AVX512VNNI__ 1

#include <stdlib.h>

#include "vector.h"

// That build also uses VNNI's one instruction, which multiplies unsigned bytes by signed ones.
#define add_dots add_dots_with_vnni
#include "dot.h"
#undef add_dots

// The even bytes or the odd ones, widened to 16 bits.
INLINE __m512i emulated_bytes(Ints quads, bool odd, bool is_signed) {
    const __m512i high = odd ? (__m512i)quads : _mm512_slli_epi16((__m512i)quads, 8);
    return is_signed ? _mm512_srai_epi16(high, 8) : _mm512_srli_epi16(high, 8);
}

INLINE Ints emulated_dots(Ints sums, Ints weights, bool are_signed, Ints operands) {
    for (int odd = 0; odd < 2; odd++)
        sums += (Ints)_mm512_madd_epi16(emulated_bytes(weights, odd, are_signed),
                                        emulated_bytes(operands, odd, true));
    return sums;
}

INLINE Ints add_dots(Ints sums, Ints weights, Ints operands) {
    return emulated_dots(sums, weights, false, operands);
}

// They are weak, so that all source files share each thread's registers.
__attribute__((weak)) __thread Ints emulated_registers[8][AMX_ROWS];
__attribute__((weak)) __thread bool emulated_is_configured;

// The real instructions also fault on a thread that has not set the registers' shapes.
static inline Ints *emulated_register(int number) {
    if (!emulated_is_configured) abort();
    return emulated_registers[number];
}

static inline void emulated_configuration(void) {
    memset(emulated_registers, 0, sizeof emulated_registers);
    emulated_is_configured = true;
}

#define EMULATED static __attribute__((noinline, unused))

EMULATED void emulated_load(Ints *to, const void *base, size_t stride) {
    for (int row = 0; row < AMX_ROWS; row++)
        memcpy(to + row, (const char *)base + row * stride, AMX_ROW_BYTES);
}

EMULATED void emulated_store(const Ints *from, void *base, size_t stride) {
    for (int row = 0; row < AMX_ROWS; row++)
        memcpy((char *)base + row * stride, from + row, AMX_ROW_BYTES);
}

// The even and the odd products have a sum each. The kernels' threads flush denormals, as AMX does.
EMULATED void emulated_tdpbf16ps(Ints *sums, const Ints *operands, const Ints *weights) {
    for (int row = 0; row < AMX_ROWS; row++) {
        Vec even = {0}, odd = {0};
        for (int pair = 0; pair < AMX_ROWS; pair++) {
            const Bits x = (uint32_t)operands[row][pair] + (Bits){0}, y = (Bits)weights[pair];
            even = vec_fma((Vec)(x << 16), (Vec)(y << 16), even);
            odd = vec_fma((Vec)(x & 0xffff0000), (Vec)(y & 0xffff0000), odd);
        }
        sums[row] = (Ints)((Vec)sums[row] + (even + odd));
    }
}

EMULATED void emulated_tdpbssd(Ints *sums, const Ints *operands, const Ints *weights) {
    for (int row = 0; row < AMX_ROWS; row++) {
        Ints dots = sums[row];
        for (int quad = 0; quad < AMX_ROWS; quad++)
            dots = emulated_dots(dots, weights[quad], true, operands[row][quad] + (Ints){0});
        sums[row] = dots;
    }
}

#undef AMX_LOAD
#undef AMX_STREAM
#undef AMX_STORE
#undef AMX_ZERO
#undef AMX_ADD_PRODUCTS
#undef AMX_ADD_DOTS
// A new macro in amx.h must fail to build here, rather than run a real instruction.
#undef AMX_MOVE
#undef AMX_ADD

#define configure_amx emulated_configuration
#define AMX_LOAD(n, base, stride) emulated_load(emulated_register(n), base, stride)
#define AMX_STREAM AMX_LOAD
#define AMX_STORE(n, base, stride) emulated_store(emulated_register(n), base, stride)
#define AMX_ZERO(n) memset(emulated_register(n), 0, AMX_ROWS * AMX_ROW_BYTES)
#define AMX_ADD_PRODUCTS(sums, operands, weights) \
    emulated_tdpbf16ps(emulated_register(sums), emulated_register(operands), \
                       emulated_register(weights))
#define AMX_ADD_DOTS(sums, operands, weights) \
    emulated_tdpbssd(emulated_register(sums), emulated_register(operands), \
                     emulated_register(weights))
