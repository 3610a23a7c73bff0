#include "quantized.h"

EXPORT const Layout layout = {
    .panel = PANEL,
    .tile_rows = TILE_ROWS,
    .strip = STRIP,
    .operand_bytes = sizeof(Operand),
    .group = GROUP,
    .operand_group_bytes = sizeof(OperandGroup),
    .max_head_dim = MAX_HEAD_DIM,
};
