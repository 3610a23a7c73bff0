"""Mirrors kernels/abi.h, field for field."""

from ctypes import Structure, c_float, c_int32, c_void_p
from typing import Any


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class Layout(Structure):
    _fields_ = _fields(
        c_int32, "panel tile_rows strip operand_bytes group operand_group_bytes max_head_dim"
    )


class Step(Structure):
    _fields_ = (
        *_fields(c_int32, "chunk_count token_count logit_count pick_count"),
        *_fields(c_int32, "threads tokens_stride block_tables_stride masks_stride"),
        *_fields(c_void_p, "chunks picks tokens block_tables sampling masks abandoned"),
    )


class Heads(Structure):
    _fields_ = (
        *_fields(c_int32, "heads kv_heads head_dim rope_width window"),
        ("rope_table", c_void_p),
    )


class Matrix(Structure):
    _fields_ = (
        *_fields(c_int32, "inputs outputs bits is_gated"),
        *_fields(c_void_p, "panels bias input_scales"),
    )


class Routing(Structure):
    _fields_ = (
        *_fields(c_int32, "experts active normalized block_count"),
        *_fields(c_void_p, "blocks places shares"),
    )


class Op(Structure):
    _fields_ = (
        *_fields(
            c_void_p, "kernel step rows input output matrix next_matrix norm memory heads routing"
        ),
        *_fields(c_int32, "input_width output_width"),
        ("scale", c_float),
    )
