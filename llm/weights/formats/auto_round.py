"""AutoRound's own exports, whose integer weights are packed as GPTQ's or AWQ's are."""

import msgspec

from llm.weights.formats import awq, gptq
from llm.weights.formats.base import (
    Format,
    Section,
    distinct_schemes,
    parse,
    refuse_features,
    unsupported,
)

_UNQUANTIZED_BITS = 16
_AWQ_PACKINGS = ("auto_round:auto_awq", "auto_round:awq")
_GPTQ_VERSIONS = {
    "auto": 1,
    "auto_round:auto_gptq": 1,
    "auto_round:gptq": 1,
    "auto_round:gptq:exllamav2": 1,
    "auto_round": 2,
    "auto_round:gptqmodel": 2,
    "auto_round:exllamav2": 2,
}


class _Override(msgspec.Struct):
    bits: int | None = None
    group_size: int | None = None
    data_type: str | None = None


class _Settings(_Override):
    sym: bool = True
    packing_format: str | None = None
    backend: str | None = None  # The older name for `packing_format`.
    extra_config: dict[str, _Override] | None = None  # Other sizes for some modules.


def from_config(section: Section) -> Format:
    settings = parse(section, _Settings)
    refuse_features(
        "AutoRound", section, ("rotation_config", "spinquant_config", "hadamard_config")
    )
    schemes = [settings, *(settings.extra_config or {}).values()]
    schemes = [each for each in schemes if (each.bits or 0) < _UNQUANTIZED_BITS]
    for scheme in schemes:
        if scheme.data_type and not scheme.data_type.lower().startswith("int"):
            raise unsupported("AutoRound's data_type", scheme.data_type, ["int"])
    widths = distinct_schemes(each.bits for each in schemes if each.bits)
    group_sizes = distinct_schemes(
        each.group_size for each in schemes if each.group_size is not None
    )
    packing = (settings.packing_format or settings.backend or "auto").lower()
    if packing in _AWQ_PACKINGS:
        return awq.with_sizes(widths, group_sizes)
    if packing not in _GPTQ_VERSIONS:
        raise unsupported("AutoRound's packing_format", packing, ["GPTQ's", "AWQ's"])
    version = _GPTQ_VERSIONS[packing]
    return gptq.with_sizes(widths, group_sizes, version=version, is_symmetric=settings.sym)
