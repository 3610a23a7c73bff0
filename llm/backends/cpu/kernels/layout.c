#include "coded.h"
#include "matmul_plan.h"

EXPORT const Layout layout = {
    .panel = PANEL,
    .tile_rows = TILE_ROWS,
    .strip = STRIP,
    .depth_padding = DEPTH_PADDING,
    .operand_bytes = sizeof(Operand),
    .segment = SEGMENT,
    .segment_bytes = sizeof(QuantizedSegment) / QUANTIZED_ROWS,
    .max_head_dim = MAX_HEAD_DIM,
    .max_encoder_head_dim = MAX_ENCODER_HEAD_DIM,
    .max_scan_dim = MAX_SCAN_DIM,
    .split_panels_for_each_thread = SPLIT_PANELS_FOR_EACH_THREAD,
    .superblock = SUPERBLOCK,
    .unit = UNIT,
    .unit_bytes = sizeof(CodedOperands),
    .wide_codes_are_signed = WIDE_CODES_ARE_SIGNED,
};
