"""What a model is loaded from, and how a failed load names it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from llm.errors import LoadError
from llm.settings import EngineSettings
from pool.settings import ModelSettings


@contextmanager
def naming(name: str, wanted: Mapping[str, ModelSettings]) -> Iterator[None]:
    try:
        yield
    except LoadError as error:
        raise LoadError(f"{name}: {error}" if len(wanted) > 1 else str(error)) from error


def source_of(settings: ModelSettings) -> object:
    """Differs whenever the weights must be loaded again."""
    stamps = []
    for model in filter(None, [settings.model, settings.draft_model]):
        with suppress(OSError):  # A model on the hub has no folder.
            for path in sorted(Path(model).expanduser().iterdir()):
                if path.suffix in (".safetensors", ".json", ".jinja"):
                    stamps.append((path.resolve(), path.stat().st_mtime_ns))
    with suppress(OSError, ValueError):  # A template may be given as its text.
        if template := settings.chat_template:
            stamps.append((Path(template), Path(template).expanduser().stat().st_mtime_ns))
    return [getattr(settings, name) for name in EngineSettings.__struct_fields__], stamps
