// The kernels that only images need: those of the tower, and the one that feeds the decoder.
// A task is one row of the output.
#include "activation.h"

#define COUNT_ROWS(arguments) (*(arguments)->output.count)

// Writes some columns of the tower's embeddings over a step's image tokens, or adds them.
STRUCT(PlaceImages, const Step *step; Activation output; int32_t first_column, adds_to_output;);

static int count_tokens(const PlaceImages *place) {
    return place->step->embedding_rows ? place->step->token_count : 0;
}

static void run_place_images(const PlaceImages *place, int token, int thread) {
    const Step *step = place->step;
    if (step->embedding_rows[token] < 0) return;
    const float *from = step->embeddings + place->first_column;
    from += (size_t)step->embedding_rows[token] * step->embedding_width;
    float *to = float_row(&place->output, token);
    for (int at = 0; at < place->output.width; at++)
        to[at] = place->adds_to_output ? to[at] + from[at] : from[at];
}

KERNEL(place_images, PlaceImages, count_tokens, run_place_images);

// Each row is a weighted sum of `taps` rows of a table.
STRUCT(BlendRows,
    const float *table;
    const int32_t *indices;  // [row][tap]
    const float *weights;  // [row][tap]
    int32_t taps;
    Activation output;
);

static void run_blend_rows(const BlendRows *blend, int row, int thread) {
    const int width = blend->output.width;
    for (int at = 0, left = width; left > 0; at += LANES, left -= LANES) {
        Vec sum = vec_splat(0);
        for (int tap = row * blend->taps; tap < (row + 1) * blend->taps; tap++) {
            const float *from = blend->table + (size_t)blend->indices[tap] * width + at;
            sum += vec_load_some(from, left, 0) * blend->weights[tap];
        }
        store_columns(&blend->output, row, at, sum, left);
    }
}

KERNEL(blend_rows, BlendRows, COUNT_ROWS, run_blend_rows);

// Makes one row of floats from each `count` rows: side by side, or as their mean.
STRUCT(MergeRows, Activation input, output; int32_t count, averages;);

static void run_merge_rows(const MergeRows *merge, int row, int thread) {
    const int width = merge->input.width, first = row * merge->count;
    float *out = float_row(&merge->output, row);
    if (!merge->averages) {
        for (int each = 0; each < merge->count; each++)
            read_columns(&merge->input, first + each, 0, width, out + each * width);
        return;
    }
    for (int at = 0, left = width; left > 0; at += LANES, left -= LANES) {
        Vec sum = vec_splat(0);
        for (int each = 0; each < merge->count; each++)
            sum += load_columns(&merge->input, first + each, at, left);
        vec_store_some(out + at, sum / (float)merge->count, left);
    }
}

KERNEL(merge_rows, MergeRows, COUNT_ROWS, run_merge_rows);

STRUCT(Clamp, Activation input, output; float lowest, highest;);

static void run_clamp(const Clamp *clamp, int row, int thread) {
    const Vec lowest = vec_splat(clamp->lowest), highest = vec_splat(clamp->highest);
    for (int at = 0, left = clamp->input.width; left > 0; at += LANES, left -= LANES) {
        const Vec values = load_columns(&clamp->input, row, at, left);
        store_columns(&clamp->output, row, at, vec_max(lowest, vec_min(highest, values)), left);
    }
}

KERNEL(clamp, Clamp, COUNT_ROWS, run_clamp);

STRUCT(Standardize, Activation input, output; const float *means, *scales;);

static void run_standardize(const Standardize *call, int row, int thread) {
    for (int at = 0, left = call->input.width; left > 0; at += LANES, left -= LANES) {
        Vec values = load_columns(&call->input, row, at, left);
        values -= vec_load_some(call->means + at, left, 0);
        values *= vec_load_some(call->scales + at, left, 0);
        store_columns(&call->output, row, at, values, left);
    }
}

KERNEL(standardize, Standardize, COUNT_ROWS, run_standardize);
