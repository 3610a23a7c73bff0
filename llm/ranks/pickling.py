"""Pickles a plan's records as one MessagePack string, which is far quicker than one by one."""

import operator
from typing import Any

from msgspec import msgpack

from llm.step import Chunk, SamplePlan, SampleRequest, StepPlan

_ENCODER = msgpack.Encoder(enc_hook=operator.index)  # It takes NumPy's integers too.
# By the name of the plan's field.
_DECODERS: dict[str, msgpack.Decoder[Any]] = {
    "chunks": msgpack.Decoder(list[Chunk]),
    "samples": msgpack.Decoder(list[SampleRequest]),
}


def packed_plans(
    plan: StepPlan | None, sampling: SamplePlan | None, ahead: StepPlan | None = None
) -> tuple[StepPlan | None, SamplePlan | None, StepPlan | None]:
    """They are fit only for pickling, and come out of that as they were."""
    return _packed(plan, "chunks"), _packed(sampling, "samples"), _packed(ahead, "chunks")


def _packed(plan: Any, field: str) -> Any:
    return plan and plan._replace(**{field: _Encoded(field, getattr(plan, field))})


class _Encoded:
    """Is unpickled as the records that it was made from."""

    def __init__(self, field: str, records: object) -> None:
        self._arguments = field, _ENCODER.encode(records)

    def __reduce__(self) -> tuple[Any, ...]:
        return _decoded, self._arguments


def _decoded(field: str, data: bytes) -> Any:
    return _DECODERS[field].decode(data)
