// Quantizes one group of operands, or of 8-bit weights.
#pragma once

#include "quantized.h"

typedef QuantizedValue QuantizedValues __attribute__((vector_size(LANES * sizeof(QuantizedValue))));

INLINE void quantize_group(Vec values[GROUP_VECS], QuantizedGroup *out, int row) {
    rotate_group(values);
    const float largest = largest_magnitude(values);
    Vec total = vec_splat(0);
    UNROLLED for (int v = 0; v < GROUP_VECS; v++) {
        Vec rounded = vec_round(values[v] * (127 / largest));
        QuantizedValues quantized =
            __builtin_convertvector(__builtin_convertvector(rounded, Ints), QuantizedValues);
        memcpy(out->values[row] + v * LANES, &quantized, sizeof quantized);
        total += rounded;
    }
    out->scales[row] = largest * (1.0f / 127);
    out->biases[row] = DOT_OFFSET ? -DOT_OFFSET * vec_sum(total) : 0;
}

// Takes rotated weights, and returns their scale.
INLINE Bf16 choose_bytes(const Vec values[GROUP_VECS], Ints bytes[GROUP_VECS]) {
    // Not 127: the scale may be rounded down.
    const Bf16 scale = float_to_bf16(largest_magnitude(values) / 126.9f);
    for (int v = 0; v < GROUP_VECS; v++) {
        Vec rounded = vec_round(values[v] * (1 / bf16_to_float(scale)));
        bytes[v] = __builtin_convertvector(rounded, Ints) + WEIGHT_OFFSET;
    }
    return scale;
}
