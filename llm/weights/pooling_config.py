"""Finds out whether a model embeds or scores, and how, from its sentence-transformers files."""

import sys
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeVar, cast, get_args

from msgspec import Meta, Struct

from llm.errors import LoadError
from llm.weights.checkpoint import Checkpoint

PoolingMode = Literal["cls", "mean", "max", "lasttoken"]
File = TypeVar("File")
_Positive = Annotated[int, Meta(ge=1)]

_MODULES = "modules.json"
_KNOWN_MODULES = (
    ["Transformer"],
    ["Transformer", "Pooling"],
    ["Transformer", "Pooling", "Normalize"],
)
# Older files have a flag for each mode.
_MODES_BY_FLAG = {"cls_token": "cls", "mean_tokens": "mean", "max_tokens": "max"}


@dataclass(frozen=True, kw_only=True)
class PoolingConfig:
    task: Literal["embed", "score"]
    mode: PoolingMode | None = None  # A classifier pools as its architecture says.
    # Embeddings are scaled to a length of 1, or scores go through a sigmoid.
    has_activation: bool
    dimensions: int | None = None  # The model's own cut of its embeddings.
    max_tokens: int | None = None  # The longest input that it is meant for.
    prefix: str = ""  # Put before each text, or each query.
    lowers_case: bool = False


class _Module(Struct):
    type: str
    path: str = ""


class _TransformerFile(Struct):
    max_seq_length: _Positive | None = None
    do_lower_case: bool = False


class _ModelFile(Struct):
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    truncate_dim: _Positive | None = None
    activation_fn: str | None = None


class _TokenizerFile(Struct):
    model_max_length: Annotated[float, Meta(ge=1)] | None = None


def read_pooling_config(checkpoint: Checkpoint, config: Any) -> PoolingConfig | None:
    """Returns None for a model that has neither a pooling module nor a classifier."""
    modules = _read(checkpoint, _MODULES, list[_Module])
    kinds = [module.type.rpartition(".")[2] for module in modules]
    is_classifier = any(n.endswith("ForSequenceClassification") for n in config.architectures or ())
    if "Pooling" not in kinds and not is_classifier:
        return None
    if kinds and kinds not in _KNOWN_MODULES:
        raise LoadError(
            f"{_MODULES} lists {', '.join(kinds)}, but only Transformer, Pooling and Normalize "
            "are supported, in that order"
        )
    transformer = _read(checkpoint, "sentence_bert_config.json", _TransformerFile)
    model = _read(checkpoint, "config_sentence_transformers.json", _ModelFile)
    tokenizer = _read(checkpoint, "tokenizer_config.json", _TokenizerFile)
    longest = transformer.max_seq_length or tokenizer.model_max_length
    prefix = model.prompts.get(model.default_prompt_name or "") or ""
    shared: dict[str, Any] = {
        "max_tokens": longest and int(min(longest, sys.maxsize)),
        "prefix": prefix,
        "lowers_case": transformer.do_lower_case,
    }
    if "Pooling" not in kinds:
        if config.num_labels != 1:
            raise LoadError(
                f"this classifier has {config.num_labels} labels; only cross-encoders with one "
                "are supported"
            )
        return PoolingConfig(task="score", has_activation=_has_sigmoid(config, model), **shared)
    return PoolingConfig(
        task="embed",
        mode=_pooling_mode(checkpoint, f"{modules[1].path}/config.json", bool(prefix)),
        has_activation="Normalize" in kinds,
        dimensions=model.truncate_dim,
        **shared,
    )


def _pooling_mode(checkpoint: Checkpoint, name: str, has_prefix: bool) -> PoolingMode:
    given = checkpoint.read_json(name)
    flags = [key.removeprefix("pooling_mode_") for key, is_set in given.items() if is_set is True]
    older = [_MODES_BY_FLAG.get(flag, flag) for flag in flags if flag != "include_prompt"]
    stated = given.get("pooling_mode") or older or "mean"
    mode = " and ".join(map(str, stated)) if isinstance(stated, list) else stated
    if mode not in get_args(PoolingMode):
        raise LoadError(
            f"{name} asks for {mode} pooling, but only one of "
            f"{', '.join(get_args(PoolingMode))} is supported"
        )
    if has_prefix and given.get("include_prompt") is False:
        raise LoadError(f"{name} leaves the default prompt out of pooling, which is not supported")
    return cast(PoolingMode, mode)


def _has_sigmoid(config: Any, model: _ModelFile) -> bool:
    """Each generation of sentence-transformers has kept the activation in another place."""
    name = (
        model.activation_fn
        or (getattr(config, "sentence_transformers", None) or {}).get("activation_fn")
        or getattr(config, "sbert_ce_default_activation_function", None)
        or "Sigmoid"
    )
    if (kind := str(name).rpartition(".")[2]) not in ("Sigmoid", "Identity"):
        raise LoadError(f"the cross-encoder's activation {name} is not supported")
    return kind == "Sigmoid"


def _read(checkpoint: Checkpoint, name: str, kind: type[File]) -> File:
    """A file that is absent counts as an empty one."""
    return checkpoint.read_as(name, kind) if checkpoint.has_file(name) else kind()
