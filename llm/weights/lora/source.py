"""Reads an adapter's tensors from PEFT's file, module by module."""

import hashlib
import re
from collections import defaultdict
from typing import NamedTuple

import msgspec
import safetensors.torch
from safetensors import SafetensorError
from torch import Tensor

from llm.errors import LoadError, first_line
from llm.weights.checkpoint import Checkpoint
from llm.weights.lora.config import LoraConfig, read_lora_config, unsupported
from llm.weights.model_name import ADAPTER_CONFIG, ADAPTER_WEIGHTS, ModelName
from llm.weights.reader import listed, without_root

_TEMPLATE = "chat_template.jinja"
_WRAPPER = "base_model.model."
_LORA_TENSOR = re.compile(r"(.+)\.(lora_A|lora_B|lora_magnitude_vector)(?:\.weight)?")
# When the output matrix is adapted, PEFT saves it and the embedding beside the adapter.
_SAVED_MATRIX = re.compile(r"(.+?)(?:\.base_layer)?\.weight")


class LoraModule(NamedTuple):
    """It adds `scale * up @ down` to one linear module's weight."""

    down: Tensor  # PEFT's A: [rank, inputs].
    up: Tensor  # PEFT's B: [outputs, rank].
    scale: float
    magnitudes: Tensor | None  # With DoRA, the length that each row of the sum is brought to.


class StoredAdapter(NamedTuple):
    """Modules are named relative to the text model's root, as in the weight specs."""

    modules: dict[str, LoraModule]
    whole_weights: dict[str, Tensor]
    digest: str  # Of all that was read.


def open_adapter(path: str) -> Checkpoint:
    """A folder, or a repository on the hub, which may end in `@REVISION`."""
    if not (folder := ModelName.parse(path).path):
        repo, _, revision = path.partition("@")
        return Checkpoint(repo, revision or None)
    if not (folder / ADAPTER_CONFIG).is_file():
        raise LoadError(f"{path} is not a folder with PEFT's {ADAPTER_CONFIG}")
    return Checkpoint(path)


def pinned_adapter(path: str) -> str:
    """Names an adapter on the hub by the commit that it is at now."""
    checkpoint = open_adapter(path)
    return f"{checkpoint.name}@{checkpoint.commit}"


def read_adapter(checkpoint: Checkpoint) -> StoredAdapter:
    config = read_lora_config(checkpoint.read_json(ADAPTER_CONFIG))
    tensors, digest = _read_tensors(checkpoint, config)
    by_module: defaultdict[str, dict[str, Tensor]] = defaultdict(dict)
    whole_weights, others = {}, []
    for stored_name, tensor in sorted(tensors.items()):
        name = stored_name.removeprefix(_WRAPPER)
        if not (tensor.is_floating_point() and tensor.bfloat16().isfinite().all()):
            raise LoadError(f"{name} holds values that are not finite floats")
        if found := _LORA_TENSOR.fullmatch(name):
            by_module[found[1]][found[2]] = tensor
        elif found := _SAVED_MATRIX.fullmatch(name):
            whole_weights[without_root(found[1])] = tensor
        else:
            others.append(name)
    if others:
        raise unsupported(listed(others))
    if not by_module:
        raise LoadError(f"{ADAPTER_WEIGHTS} holds no lora_A or lora_B tensor")
    modules = {without_root(name): _module(name, own, config) for name, own in by_module.items()}
    return StoredAdapter(modules=modules, whole_weights=whole_weights, digest=digest)


def base_of(checkpoint: Checkpoint) -> Checkpoint:
    """The model that an adapter says it was trained on."""
    config = read_lora_config(checkpoint.read_json(ADAPTER_CONFIG))
    advice = "serve its base model, with the adapter in --lora-modules"
    if not config.base_model_name_or_path:
        raise LoadError(f"{checkpoint.name} is an adapter that names no base; {advice}")
    try:
        return Checkpoint(config.base_model_name_or_path, config.revision)
    except LoadError as error:
        raise LoadError(f"the base of {checkpoint.name}: {error}; {advice}") from error


def template_of(adapter: Checkpoint | None) -> str | None:
    """The file of a chat template that an adapter brings without a tokenizer of its own."""
    if not adapter or adapter.has_file("tokenizer.json") or not adapter.has_file(_TEMPLATE):
        return None
    return str(adapter.folder / _TEMPLATE)


def _read_tensors(checkpoint: Checkpoint, config: LoraConfig) -> tuple[dict[str, Tensor], str]:
    """Reads the file once and unmapped, since a training run may be replacing it."""
    checkpoint.fetch_adapter()
    if not checkpoint.has_file(ADAPTER_WEIGHTS):
        raise LoadError(f"{checkpoint.name} has no {ADAPTER_WEIGHTS}; only safetensors load")
    try:
        data = (checkpoint.folder / ADAPTER_WEIGHTS).read_bytes()
        tensors = safetensors.torch.load(data)
    except (OSError, SafetensorError) as error:
        raise LoadError(f"cannot read {ADAPTER_WEIGHTS}: {first_line(error)}") from error
    digest = hashlib.sha256(msgspec.json.encode(config))
    digest.update(data)
    return tensors, digest.hexdigest()


def _module(name: str, tensors: dict[str, Tensor], config: LoraConfig) -> LoraModule:
    needed = {"lora_A", "lora_B"} | ({"lora_magnitude_vector"} if config.use_dora else set())
    if tensors.keys() != needed:
        raise LoadError(
            f"{name} has {' and '.join(tensors)}, but {ADAPTER_CONFIG} implies "
            f"{' and '.join(sorted(needed))}"
        )
    down, up, rank = tensors["lora_A"], tensors["lora_B"], config.rank_of(name)
    if down.ndim != 2 or up.ndim != 2:
        raise unsupported(f"LoRA on {name}, which is not a linear layer,")
    magnitudes = tensors.get("lora_magnitude_vector")
    if (len(down), up.shape[1]) != (rank, rank):
        raise LoadError(
            f"{name} has A of shape {list(down.shape)} and B of shape {list(up.shape)}, but "
            f"{ADAPTER_CONFIG} implies rank {rank}"
        )
    if magnitudes is not None and magnitudes.shape != (len(up),):
        raise LoadError(f"{name} has {list(magnitudes.shape)} magnitudes for {len(up)} outputs")
    if not (up.float() * (scale := config.scale_of(name))).isfinite().all():
        raise LoadError(f"the scale of {name}, {scale:g}, is too large")
    return LoraModule(down=down, up=up, scale=scale, magnitudes=magnitudes)
