// Multiplies a quantized tile on the matrix registers. One instruction takes a whole group.
//
// The dots must pass through memory to be scaled. Two sets of registers take turns, so that the
// vector units scale one group while the matrix unit multiplies a later one. Dots are exact, so
// the sums have the same bits as those from the vector registers.
#if defined(__AMX_TILE__)
#include "quantized.h"

enum { QUAD_ROW_BYTES = PANEL * QUAD };

// Integers that are added to this float's bits are added to its value, so dots need no conversion.
#define ORIGIN 0x1.8p23f
static const float ORIGINS[LANES] __attribute__((aligned(64))) = {[0 ... LANES - 1] = ORIGIN};

#define START_DOTS(dots, operands, weights, from, panel) \
    do {                                                 \
        AMX_LOAD(dots, ORIGINS, 0);                      \
        AMX_LOAD(operands, from, GROUP);                 \
        AMX_LOAD(weights, panel, QUAD_ROW_BYTES);        \
        AMX_ADD_DOTS(dots, operands, weights);           \
    } while (0)

// Half of the outputs at a time, so that their sums fit the vector registers.
INLINE void multiply_half(const QuantizedTile *given, int half) {
    const QuantizedTile tile = *given;  // The assembly makes the compiler forget what is in memory.
    const size_t bytes = group_bytes(8);
    const int prefetch_bytes = ceil_div(tile.prefetch_bytes, 2);
    const char *prefetch = (const char *)tile.prefetch + half * tile.groups * prefetch_bytes;
    float *out = tile.sums + half * LANES;
    Vec dots[2][AMX_ROWS];
    Vec sums[AMX_ROWS];
    UNROLLED for (int row = 0; row < AMX_ROWS; row++)
        sums[row] = tile.add_to_sums ? vec_load(out + row * tile.sums_stride) : vec_splat(0);

    for (int group = 0; group < tile.groups + 2; group++) {
        const uint8_t *weights = tile.panel + group * bytes + SCALE_BYTES + half * sizeof(Vec);
        if (group < tile.groups) {
            prefetch_range(prefetch + group * prefetch_bytes, prefetch_bytes);
            if (group % 2)
                START_DOTS(1, 3, 5, tile.operands[group].values, weights);
            else
                START_DOTS(0, 2, 4, tile.operands[group].values, weights);
        }
        if (group >= 1 && group <= tile.groups) {
            if (group % 2)
                AMX_STORE(0, dots[0], sizeof(Ints));
            else
                AMX_STORE(1, dots[1], sizeof(Ints));
        }
        if (group < 2) continue;
        const Bits pairs = (Bits)vec_load(tile.panel + (group - 2) * bytes);
        const Vec scales = (Vec)(half ? pairs & 0xffff0000 : pairs << 16);
        UNROLLED for (int row = 0; row < AMX_ROWS; row++) {
            // The product with ORIGIN is exact, so this is the dot times its scale, rounded once.
            const Vec scaled = vec_fma(dots[group % 2][row], scales, scales * -ORIGIN);
            sums[row] = vec_fma(scaled, vec_splat(tile.operands[group - 2].scales[row]), sums[row]);
        }
    }
    UNROLLED for (int row = 0; row < AMX_ROWS; row++)
        vec_store(out + row * tile.sums_stride, sums[row]);
}

void multiply_bytes_on_amx(const QuantizedTile *tile) {
    multiply_half(tile, 0);
    multiply_half(tile, 1);
}
#endif
