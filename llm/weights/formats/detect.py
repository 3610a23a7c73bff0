"""Finds a checkpoint's quantization config, wherever its writer put it, and picks the format."""

from collections.abc import Callable
from typing import Any

from llm.errors import LoadError
from llm.weights.formats import auto_round, awq, compressed_tensors, fp4, fp8, gptq, modelopt
from llm.weights.formats.base import Format, Section, parse, unsupported

_METHODS: dict[str, Callable[[Section], Format]] = {
    "awq": awq.from_config,
    "gptq": gptq.from_config,
    "auto-round": auto_round.from_config,
    "compressed-tensors": compressed_tensors.from_config,
    "fp8": fp8.from_config,
    "fbgemm_fp8": fp8.fbgemm_from_config,
    "mxfp4": fp4.mxfp4_from_config,
    "modelopt": modelopt.from_config,
}
_ALIASES = {
    "intel/auto-round": "auto-round",
    "auto_round": "auto-round",
    "compressed_tensors": "compressed-tensors",
    "modelopt_fp4": "modelopt",
}
# These writers may leave config.json as it was. Each file's method need not be stated in it.
_SIDE_FILES = {
    "hf_quant_config.json": "modelopt",
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
}


def find_section(
    config: dict[str, Any],
    has_file: Callable[[str], bool],
    read_json: Callable[[str], dict[str, Any]],
) -> Section | None:
    """`config` is config.json. None means that the checkpoint is not quantized."""
    configs = [each for each in (config, config.get("text_config")) if isinstance(each, dict)]
    if any(each.get("quantization") for each in configs):
        raise LoadError("weights quantized with MLX are not supported")
    for key in ("quantization_config", "compression_config"):  # The second is the older name.
        for each in configs:
            if each.get(key):
                return parse(each[key], Section)
    for name, method in _SIDE_FILES.items():
        if has_file(name):
            section = read_json(name)
            return {"quant_method": method} | parse(section.get("quantization", section), Section)
    return None


def pick_format(section: Section) -> Format:
    """Refuses what would not be read correctly."""
    method = section.get("quant_method")
    if not method and "quant_algo" in section:
        method = "modelopt"
    if not method and (section.get("load_in_4bit") or section.get("load_in_8bit")):
        method = "bitsandbytes"
    if not method:
        raise LoadError("the weights are quantized, but quantization_config has no quant_method")
    name = str(method).lower()
    if not (from_config := _METHODS.get(_ALIASES.get(name, name))):
        raise unsupported("the method", method, _METHODS)
    return from_config(section)
