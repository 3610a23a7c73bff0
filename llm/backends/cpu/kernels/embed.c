// Looks tokens up in a packed matrix, so that a tied output head needs no second copy.
// A task is one token.
#include "activation.h"
#include "coded.h"
#include "quantize.h"
#include "step.h"

// A rank's table starts at token `first`, and gives zeros for the tokens that it lacks.
STRUCT(Embed,
    const Step *step;
    const Matrix *table;
    Activation output;
    float scale;
    int32_t first;
);

static int count_tokens(const Embed *embed) { return embed->step->token_count; }

static void read_bf16(const Matrix *table, int id, float scale, float *out) {
    const Bf16 *weights = (const Bf16 *)table->panels;
    for (int at = 0; at < table->inputs; at++)
        out[at] = bf16_to_float(weights[panel_index(id, at, table->inputs)]) * scale;
}

static void read_bytes(const Matrix *table, int id, float scale, float *out) {
    const uint8_t *panel = panel_at(table, id / PANEL);
    for (int first = 0; first < table->inputs; first += MAX_GROUP) {
        const int depth = group_depth(first, table->inputs, 8);
        const uint8_t *group = panel + panel_bytes(first, 8);
        union { Vec vectors[GROUP_VECS]; float each[MAX_GROUP]; } values;
        for (int at = 0; at < depth; at++)
            values.each[at] = (int8_t)(group[weight_index(id % PANEL, at, 8)] - WEIGHT_OFFSET);
        rotate_group(values.vectors, depth);
        float factor = scale * bf16_to_float(((const Bf16 *)group)[scale_index(id % PANEL)]);
        for (int at = first; at < min_int(first + depth, table->inputs); at++)
            out[at] = values.each[at - first] * table->input_scales[at] * factor;
    }
}

static void read_coded(const Matrix *table, int id, float scale, float *out) {
    CodedSlice slice;
    for (int at = 0; at < slice_count(table); at++) {
        const int start = slice_start(table, at), depth = slice_start(table, at + 1) - start;
        const uint8_t *weights = panel_at(table, id / PANEL) + bytes_for_depth(table, start);
        open_slice(&slice, table->coding, weights, depth);
        read_headers(&slice, 0, depth);
        const Prefetch nothing = {.from = (const char *)weights};
        if (!has_float_codes(table->coding)) unpack_slice(&slice, nothing);
        read_slice_output(&slice, id % PANEL, out + start);
    }
    for (int at = 0; at < table->inputs; at++) out[at] *= scale;
}

static void run_embed(const Embed *embed, int token, int thread) {
    const Step *step = embed->step;
    const TokenLocation location = locate_token(step, token);
    const size_t at = (size_t)location.chunk->slot * step->tokens_stride + location.position;
    const int id = step->tokens[at] - embed->first;
    float *out = float_row(&embed->output, token);
    const Matrix *table = embed->table;
    if (id < 0 || id >= table->outputs) {
        memset(out, 0, table->inputs * sizeof(float));
        return;
    }
    if (table->coding) return read_coded(table, id, embed->scale, out);
    (table->bits == 16 ? read_bf16 : read_bytes)(table, id, embed->scale, out);
}

KERNEL(embed, Embed, count_tokens, run_embed);
