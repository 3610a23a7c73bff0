// Multiplies a quantized tile on the matrix registers: 0 to 3 hold dots, 4 and 5 operands, 6 and 7
// weights. One instruction takes a segment.
//
// Dots must pass through memory to be scaled. The vector units scale one group while the matrix
// unit multiplies the next.
#if defined(__AMX_TILE__)
#include "quantized.h"

enum { QUAD_ROW_BYTES = PANEL * QUAD };

typedef Ints Dots[QUANTIZED_ROWS][2];

INLINE void add_segment(const int8_t *operands, const uint8_t *weights, const bool is_tall) {
    AMX_LOAD(6, weights, QUAD_ROW_BYTES);
    AMX_STREAM(4, operands, SEGMENT);
    AMX_ADD_DOTS(0, 4, 6);
    AMX_LOAD(7, weights + sizeof(Vec), QUAD_ROW_BYTES);
    AMX_ADD_DOTS(1, 4, 7);
    if (!is_tall) return;
    AMX_STREAM(5, operands + AMX_ROWS * SEGMENT, SEGMENT);
    AMX_ADD_DOTS(2, 5, 6);
    AMX_ADD_DOTS(3, 5, 7);
}

// A group whose dots wait to be scaled.
typedef struct {
    Vec weight_scales[2];
    const float *operand_scales;
    bool adds_to_sums;
} Waiting;

INLINE void scale_rows(const QuantizedTile *tile, const Waiting *group, Dots dots, int first,
                       int end) {
    float *out = tile->sums + first * tile->sums_stride;
    for (int row = first; row < end; row++, out += tile->sums_stride) {
        const float operand_scale = group->operand_scales[row];
        UNROLLED for (int half = 0; half < 2; half++) {
            const Vec sums = group->adds_to_sums ? vec_load(out + half * LANES) : vec_splat(0);
            vec_store(out + half * LANES,
                      add_group(sums, dots[row][half], group->weight_scales[half], operand_scale));
        }
    }
}

INLINE void multiply(const QuantizedTile *given, int rows, const bool is_tall) {
    QuantizedTile tile = *given;  // The assembly makes the compiler forget what is in memory.
    const int rows_at_once = ceil_div(rows * SEGMENT, tile.group);
    const int prefetch_step = ceil_div(tile.prefetch.bytes * SEGMENT, tile.depth);
    Dots dots;
    Waiting waiting = {0};
    for (int first = 0; first < tile.depth; first += tile.group) {
        const Waiting own = {
            {load_scales(tile.panel, 0), load_scales(tile.panel, 1)},
            tile.operands->scales,
            first > 0,
        };
        tile.panel += SCALE_BYTES;
        AMX_ZERO(0);
        AMX_ZERO(1);
        if (is_tall) AMX_ZERO(2);
        if (is_tall) AMX_ZERO(3);
        int scaled = first ? 0 : rows;
        for (int at = first; at < min_int(first + tile.group, tile.depth); at += SEGMENT) {
            add_segment(tile.operands->values[0], tile.panel, is_tall);
            prefetch_range(tile.prefetch.from, prefetch_step);
            tile.operands++, tile.panel += SEGMENT * PANEL, tile.prefetch.from += prefetch_step;
            const int end = min_int(rows, scaled + rows_at_once);
            scale_rows(&tile, &waiting, dots, scaled, end);
            scaled = end;
        }
        scale_rows(&tile, &waiting, dots, scaled, rows);
        waiting = own;
        AMX_STORE(0, &dots[0][0], sizeof dots[0]);
        AMX_STORE(1, &dots[0][1], sizeof dots[0]);
        if (is_tall) AMX_STORE(2, &dots[AMX_ROWS][0], sizeof dots[0]);
        if (is_tall) AMX_STORE(3, &dots[AMX_ROWS][1], sizeof dots[0]);
    }
    scale_rows(&tile, &waiting, dots, 0, rows);
}

void multiply_bytes_on_amx(const QuantizedTile *tile, int rows) {
    rows > AMX_ROWS ? multiply(tile, rows, true) : multiply(tile, rows, false);
}
#endif
