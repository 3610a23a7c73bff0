#include "quantized.h"

EXPORT const Layout layout = {
    .panel = PANEL,
    .tile_rows = TILE_ROWS,
    .strip = STRIP,
    .depth_padding = DEPTH_PADDING,
    .operand_bytes = sizeof(Operand),
    .group = GROUP,
    .quantized_group_bytes = sizeof(QuantizedGroup) / QUANTIZED_ROWS,
    .max_head_dim = MAX_HEAD_DIM,
    .max_scan_dim = MAX_SCAN_DIM,
};
