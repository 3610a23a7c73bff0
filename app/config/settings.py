"""Every setting of `hotslot serve`: the served model's, and the server's own."""

from dataclasses import dataclass
from typing import Annotated, Any, get_args

import msgspec
from msgspec import Meta

from llm.settings import Bytes, Count, Name, about
from pool.settings import ModelSettings


class Settings(ModelSettings, frozen=True, kw_only=True):
    host: Annotated[Name, about("The address to listen on.")] = "127.0.0.1"
    port: Annotated[
        Annotated[int, Meta(ge=0, le=65535)], about("The port to listen on; 0 picks a free one.")
    ] = 8000
    served_model_name: Annotated[
        Name | None, about("The model's name in the API. Default: MODEL as given.")
    ] = None
    max_body_bytes: Annotated[Bytes, about("The largest request body.")] = 32 << 20
    sse_keep_alive_seconds: Annotated[
        Count, about("A stream that is silent for this long gets a comment. 0 sends none.")
    ] = 15


@dataclass(frozen=True)
class Option:
    """One setting, as its definition describes it."""

    name: str
    type: Any
    default: Any
    description: str
    other_names: tuple[str, ...]

    @property
    def kinds(self) -> tuple[msgspec.inspect.Type, ...]:
        """The types that it accepts, apart from None."""
        info = msgspec.inspect.type_info(self.type)
        kinds = info.types if isinstance(info, msgspec.inspect.UnionType) else (info,)
        return tuple(kind for kind in kinds if not isinstance(kind, msgspec.inspect.NoneType))

    @property
    def choices(self) -> tuple[Any, ...]:
        kind = self.kinds[0]
        return kind.values if isinstance(kind, msgspec.inspect.LiteralType) else ()


def _option(field: msgspec.structs.FieldInfo) -> Option:
    base, *constraints, meta = get_args(field.type)
    constrained = Annotated[base, *constraints] if constraints else base
    return Option(
        field.name, constrained, field.default, meta.description, meta.extra["other_names"]
    )


OPTIONS = [_option(field) for field in msgspec.structs.fields(Settings)]
