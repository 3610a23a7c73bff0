#pragma once

#include <arm_neon.h>

#if defined(__ARM_FEATURE_MATMUL_INT8)
// 24 of the 32 registers hold sums. A quantized tile has half the rows, which SMMLA takes in pairs.
enum { LANES = 4, TILE_ROWS = 12 };
#else
// 20 of the 32 registers hold sums.
enum { LANES = 4, TILE_ROWS = 10 };
#endif

typedef float Vec __attribute__((vector_size(LANES * sizeof(float))));
typedef int32_t Ints __attribute__((vector_size(sizeof(Vec))));

INLINE Vec vec_fma(Vec a, Vec b, Vec c) { return vfmaq_f32(c, a, b); }
INLINE Vec vec_max(Vec a, Vec b) { return vmaxq_f32(a, b); }
INLINE Vec vec_min(Vec a, Vec b) { return vminq_f32(a, b); }

INLINE Ints look_up_bytes(const uint8_t table[16], Ints indexes) {
    return (Ints)vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)indexes);
}
