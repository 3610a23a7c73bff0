// Quantizes the operands of a quantized matmul.
//
// A task is some columns of a tile of rows, or of a block of routed rows, which lie together.
#include "coded.h"
#include "quantize.h"

INLINE void quantize_at(const Operand *in, const float *scales, int count, QuantizedSegment *out,
                        int row) {
    const int depth = round_up(count, SEGMENT);
    Vec values[GROUP_VECS];
    for (int at = 0; at < depth; at += LANES) {
        const Bits is_real = (Bits)((Ints)lane_numbers() < count - at);
        const Operand *from = in + operand_index(0, at, MAX_GROUP);
        const Vec operands = at < count ? vec_load_operands(from) : vec_splat(0);
        values[at / LANES] = operands * vec_load(scales + at);
        if (count % SEGMENT) values[at / LANES] = vec_keep(values[at / LANES], is_real);
    }
    quantize_group(values, depth, out, row);
}

STRUCT(Quantize, Activation input, output; const Matrix *matrix;);

// One row is too little work to share.
INLINE int task_columns(const Quantize *quantize) {
    const Activation *input = &quantize->input;
    return *input->count == 1 && !input->blocks ? input->width : MAX_GROUP;
}

static int count_tasks(const Quantize *quantize) {
    const int count = *quantize->input.count;
    const int blocks = quantize->input.blocks ? count : ceil_div(count, TILE_ROWS);
    return blocks * ceil_div(quantize->input.width, task_columns(quantize));
}

INLINE void quantize_rows(const Quantize *quantize, RowBlock block, int first, int count) {
    const int width = quantize->input.width;
    const float *scales =
        quantize->matrix->input_scales + (size_t)block.matrix * round_up(width, SEGMENT) + first;
    const Operand *in = quantize->input.data;
    QuantizedSegment *out = quantize->output.data;
    for (int row = block.first; row < block.end; row++)
        quantize_at(in + operand_index(row, first, width), scales, count,
                    out + segment_index(row, first, width), row % QUANTIZED_ROWS);
}

// The code for a unit's largest value. Each lane tries one, from 127 down, and the one whose
// scale happens to round the whole unit best wins.
INLINE float best_largest_code(const Vec *values, float largest) {
    enum { TRIED = LANES < 8 ? 8 : LANES, RANK_MASK = 15 };
    float unit[UNIT];
    memcpy(unit, values, sizeof unit);
    Vec least = vec_splat(1);
    UNROLLED for (int first = 0; first < TRIED; first += LANES) {
        const Bits ranks = lane_numbers() + first;
        const Vec codes = 127 - __builtin_convertvector((Ints)ranks, Vec);
        const Vec factors = codes * (1 / largest);
        Vec squares[4] = {vec_splat(1e-3f)};  // So that the sum is never a subnormal.
        UNROLLED for (int at = 0; at < UNIT; at++) {
            const Vec exact = factors * unit[at], error = exact - vec_round(exact);
            squares[at % 4] = vec_fma(error, error, squares[at % 4]);
        }
        const Vec total = (squares[0] + squares[1]) + (squares[2] + squares[3]);
        const Vec errors = total / (codes * codes);
        // An error's lowest bits carry its rank through the search for the least.
        least = vec_min(least, (Vec)(((Bits)errors & ~RANK_MASK) | ranks));
    }
    return 127 - (((Bits)vec_splat(vec_largest(-least)))[0] & RANK_MASK);
}

// A file's weights are not rotated, so their operands need a scale for each unit.
INLINE void quantize_unit(const Vec *values, const Coding *coding, CodedOperands *out) {
    enum { VECS = UNIT / LANES };
    const float largest = largest_magnitude(values, UNIT, false);
    const float largest_code = best_largest_code(values, largest);
    Vec sums[2] = {0};
    UNROLLED for (int v = 0; v < VECS; v++) {
        const Vec rounded = vec_round(values[v] * (largest_code / largest));
        const Bytes bytes = __builtin_convertvector(__builtin_convertvector(rounded, Ints), Bytes);
        memcpy(out->values + v * LANES, &bytes, sizeof bytes);
        sums[2 * v / VECS] += rounded;
    }
    out->scale = largest / largest_code;
    if (coding->group == UNIT) sums[0] += sums[1];
    for (int part = 0; part * coding->group < UNIT; part++) {
        const float sum = vec_sum(sums[part]);
        out->biases[part] = __builtin_isnan(sum) ? 0 : sum * coding->base;
        out->scale += sum * 0;  // A NaN among the operands must not pass for a number.
        out->totals[part] = sum * out->scale;
    }
}

static void quantize_for_codes(const Quantize *quantize, RowBlock block, int first, int end) {
    const int width = quantize->input.width;
    const int32_t *order = quantize->matrix->input_orders;
    if (order) order += (size_t)block.matrix * width;
    const Operand *in = quantize->input.data;
    CodedOperands *out = quantize->output.data;
    for (int row = block.first; row < block.end; row++)
        for (int at = first; at < end; at += UNIT) {
            const Operand *unit = in + operand_index(row, at, width);
            Operand gathered[UNIT];
            for (int column = 0; order && column < UNIT; column++)
                gathered[column] = in[operand_index(row, order[at + column], width)];
            Vec values[UNIT / LANES];
            UNROLLED for (int v = 0; v < UNIT / LANES; v++)
                values[v] = vec_load_operands((order ? gathered : unit) + v * LANES);
            CodedOperands *to = out + coded_operands_index(row, at, width);
            quantize_unit(values, quantize->matrix->coding, to);
        }
}

static void run_quantize(const Quantize *quantize, int task, int thread) {
    const Activation input = quantize->input;
    const int columns = task_columns(quantize), parts = ceil_div(input.width, columns);
    const int row = task / parts * TILE_ROWS, start = task % parts * columns;
    const RowBlock own = {.first = row, .end = min_int(row + TILE_ROWS, *input.count)};
    const RowBlock block = input.blocks ? input.blocks[task / parts] : own;
    const int end = min_int(start + columns, input.width);
    if (quantize->matrix->coding) return quantize_for_codes(quantize, block, start, end);
    const int group = widest_group(quantize->matrix->bits);
    for (int first = start; first < end; first += group) {
        const int count = min_int(group, input.width - first);
        // The usual sizes get copies of their own, whose loops are unrolled.
        if (count == MAX_GROUP)
            quantize_rows(quantize, block, first, MAX_GROUP);
        else if (count == NIBBLE_GROUP)
            quantize_rows(quantize, block, first, NIBBLE_GROUP);
        else
            quantize_rows(quantize, block, first, count);
    }
}

KERNEL(quantize, Quantize, count_tasks, run_quantize);
