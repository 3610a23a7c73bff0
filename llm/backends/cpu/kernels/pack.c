// Packs a matrix of bf16 rows into panels, at load. A task is one panel.
#include "matrix.h"
#include "quantize.h"

#define AS_FLOAT(level) level
static const float FLOAT_LEVELS[16] = {LEVELS(AS_FLOAT)};
// The largest weight of a group is put at each of these shares of the first level in turn.
static const float REACHES[] = {0.92f, 1, 1.08f, 1.16f};

typedef Bf16 Bf16s __attribute__((vector_size(LANES * sizeof(Bf16))));

// The first `count` values, which may be fewer than LANES, then zeros.
INLINE Vec load_bf16(const Bf16 *from, int count) {
    Bf16s values = {0};
    if (count >= LANES)
        memcpy(&values, from, sizeof values);
    else if (count > 0)
        memcpy(&values, from, count * sizeof(Bf16));
    return (Vec)(__builtin_convertvector(values, Bits) << 16);
}

INLINE Ints nearest_levels(Vec values) {
    Ints indexes = {0};
    UNROLLED for (int level = 1; level < 16; level++)
        indexes -= values > (FLOAT_LEVELS[level - 1] + FLOAT_LEVELS[level]) / 2;
    return indexes;
}

INLINE Vec levels_at(Ints indexes) {
    Bits stored = (Bits)look_up_bytes(STORED_LEVELS, indexes);
    return __builtin_convertvector((Ints)((stored - WEIGHT_OFFSET) << 24) >> 24, Vec);
}

// Tries a few scales, fits each by least squares, and returns the best.
static Bf16 choose_levels(const Vec *values, int depth, Ints *best_indexes) {
    const int vecs = depth / LANES;
    Vec highest = values[0];
    for (int v = 1; v < vecs; v++) highest = vec_max(highest, values[v]);
    const float largest = largest_magnitude(values, depth, false);
    const float extreme = vec_largest(highest) == largest ? largest : -largest;
    float best_gain = 0, best_scale = 0;
    for (size_t reach = 0; reach < sizeof REACHES / sizeof *REACHES; reach++) {
        Ints indexes[GROUP_VECS];
        Vec products = vec_splat(0), squares = vec_splat(0);
        for (int v = 0; v < vecs; v++) {
            indexes[v] = nearest_levels(values[v] * (REACHES[reach] * FLOAT_LEVELS[0] / extreme));
            Vec levels = levels_at(indexes[v]);
            products = vec_fma(levels, values[v], products);
            squares = vec_fma(levels, levels, squares);
        }
        float product = vec_sum(products), scale = product / vec_sum(squares);
        if (reach && scale * product <= best_gain) continue;
        best_gain = scale * product;
        best_scale = scale;
        memcpy(best_indexes, indexes, vecs * sizeof *indexes);
    }
    return float_to_bf16(best_scale);
}

static void store_nibbles(const Vec *values, int depth, uint8_t *group, int output) {
    union { Ints vectors[GROUP_VECS]; int32_t each[MAX_GROUP]; } indexes;
    ((Bf16 *)group)[scale_index(output)] = choose_levels(values, depth, indexes.vectors);
    for (int quad = 0; quad < depth; quad += 2 * QUAD)
        for (int at = quad; at < quad + QUAD; at++)
            group[weight_index(output, at, 4)] = indexes.each[at] | indexes.each[at + QUAD] << 4;
}

static void quantize_output(const Matrix *matrix, const Bf16 *row, uint8_t *panel, int output) {
    for (int first = 0; first < matrix->inputs; first += widest_group(matrix->bits)) {
        const int depth = group_depth(first, matrix->inputs, matrix->bits);
        Vec values[GROUP_VECS];
        for (int v = 0, at = first; v < depth / LANES; v++, at += LANES)
            values[v] = load_bf16(row + at, matrix->inputs - at) /
                        (vec_load(matrix->input_scales + at) * SEGMENT);
        rotate_group(values, depth);
        uint8_t *group = panel + panel_bytes(first, matrix->bits);
        (matrix->bits == 8 ? store_weight_bytes : store_nibbles)(values, depth, group, output);
    }
}

STRUCT(Pack, const Bf16 *weights; Matrix matrix;);

static int count_panels(const Pack *pack) { return panel_count(&pack->matrix); }

// The panels come zeroed, which is right for the outputs that pad the last one.
static void run_pack(const Pack *pack, int index, int thread) {
    const Matrix *matrix = &pack->matrix;
    const int depth = matrix->inputs;
    uint8_t *panel = panel_at(matrix, index);
    for (int output = 0; output < PANEL; output++) {
        const int row_index = row_of_output(matrix, index, output);
        if (row_index < 0) continue;
        const Bf16 *row = pack->weights + (size_t)row_index * depth;
        if (matrix->bits < 16)
            quantize_output(matrix, row, panel, output);
        else
            for (int at = 0; at < depth; at += 2)
                memcpy((Bf16 *)panel + panel_index(output, at, depth), row + at, 2 * sizeof(Bf16));
    }
}

KERNEL(pack, Pack, count_panels, run_pack);

EXPORT size_t packed_bytes(const Matrix *matrix) {
    return panel_count(matrix) * bytes_for_depth(matrix, matrix->inputs);
}
