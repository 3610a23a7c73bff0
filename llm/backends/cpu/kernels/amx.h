// Intel's matrix registers: eight of 16 rows of 64 bytes each.
//
// These are written in assembly because GCC's intrinsics do not say which memory they touch.
#pragma once

#include <stddef.h>
#include <stdint.h>

enum { AMX_ROWS = 16, AMX_ROW_BYTES = 64 };

#define AMX_MOVE(instruction, base, stride) \
    __asm__ volatile(instruction : : "r"(base), "r"((size_t)(stride)) : "memory")
#define AMX_LOAD(n, base, stride) AMX_MOVE("tileloadd (%0,%1,1), %%tmm" #n, base, stride)
// For data that is read once, and should not push other data out of the L1 cache.
#define AMX_STREAM(n, base, stride) AMX_MOVE("tileloaddt1 (%0,%1,1), %%tmm" #n, base, stride)
#define AMX_STORE(n, base, stride) AMX_MOVE("tilestored %%tmm" #n ", (%0,%1,1)", base, stride)
#define AMX_ZERO(n) __asm__ volatile("tilezero %tmm" #n)
#define AMX_ADD(instruction, sums, operands, weights) \
    __asm__ volatile(instruction " %tmm" #weights ", %tmm" #operands ", %tmm" #sums)
#define AMX_ADD_PRODUCTS(sums, operands, weights) AMX_ADD("tdpbf16ps", sums, operands, weights)
#define AMX_ADD_DOTS(sums, operands, weights) AMX_ADD("tdpbssd", sums, operands, weights)

// Other libraries on the same thread may have set other shapes, or none.
static inline void configure_amx(void) {
    static const struct {
        uint8_t palette, first_row, reserved[14];
        uint16_t row_bytes[16];
        uint8_t rows[16];
    } shapes = {
        .palette = 1,
        .row_bytes = {[0 ... 7] = AMX_ROW_BYTES},
        .rows = {[0 ... 7] = AMX_ROWS},
    };
    __asm__ volatile("ldtilecfg %0" : : "m"(shapes));
}
