"""What a model is loaded from, and how a failed load names it."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import msgspec

from llm.errors import LoadError
from llm.settings import EngineSettings
from llm.weights.gguf_names import projector_beside
from llm.weights.model_name import ADAPTER_CONFIG, ModelName
from pool.settings import ModelSettings

_PATTERNS = ("*", "additional_chat_templates/*", "*_Pooling/*")
_SUFFIXES = (".safetensors", ".json", ".jinja")


@contextmanager
def naming(name: str, wanted: Mapping[str, ModelSettings]) -> Iterator[None]:
    try:
        yield
    except LoadError as error:
        raise LoadError(f"{name}: {error}" if len(wanted) > 1 else str(error)) from error


class Source(NamedTuple):
    """Each part differs whenever its weights must be loaded again."""

    base: object
    adapters: object


def source_of(settings: ModelSettings) -> Source:
    models = [settings.model, _base_named_by(settings.model), settings.draft_model]
    stamps = _stamps(filter(None, models))
    with suppress(OSError, ValueError):  # A template may be given as its text.
        if template := settings.chat_template:
            stamps.append((Path(template), Path(template).expanduser().stat().st_mtime_ns))
    values = {name: getattr(settings, name) for name in EngineSettings.__struct_fields__}
    adapters = values.pop("lora_modules") or {}
    return Source(base=(values, stamps), adapters=(adapters, _stamps(adapters.values())))


class _AdapterConfig(msgspec.Struct):
    """The whole file's reader imports torch, which a frontend for replicas does without."""

    base_model_name_or_path: str | None = None


def _base_named_by(model: str) -> str | None:
    """For an adapter in a folder, which is served in place of a model."""
    with suppress(OSError, ValueError, LoadError):  # The load reports what is wrong.
        if folder := ModelName.parse(model).path:
            text = (folder / ADAPTER_CONFIG).read_text("utf-8-sig")
            return msgspec.json.decode(text, type=_AdapterConfig).base_model_name_or_path
    return None


def _stamps(models: Iterable[str]) -> list[tuple[Path, int]]:
    stamps = []
    for model in models:
        with suppress(OSError, LoadError):  # The load reports what is wrong.
            for path in _local_files(ModelName.parse(model)):
                stamps.append((path.resolve(), path.stat().st_mtime_ns))
    return stamps


def _local_files(name: ModelName) -> list[Path]:
    if not name.path:
        return []
    if gguf := name.local_gguf():
        projector = projector_beside(gguf[0])
        return [*gguf, gguf[0].with_name(projector)] if projector else gguf
    paths = sorted(path for pattern in _PATTERNS for path in name.path.glob(pattern))
    return [path for path in paths if path.suffix in _SUFFIXES]
