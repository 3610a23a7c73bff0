"""Every setting of `hotslot serve`: the served model's, and the server's own."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal, get_args

import msgspec
from msgspec import Meta

from llm.settings import Bytes, Count, Name, Positive, about
from pool.settings import ModelSettings

# The names are vLLM's, and the numbers llama.cpp's.
LogLevel = Literal[
    "trace", "debug", "info", "warn", "warning", "error", "critical", "0", "1", "2", "3", "4", "5"
]


class Settings(ModelSettings, frozen=True, kw_only=True):
    host: Annotated[Name, about("The address to listen on.")] = "127.0.0.1"
    port: Annotated[
        Annotated[int, Meta(ge=0, le=65535)], about("The port to listen on; 0 picks a free one.")
    ] = 8000
    max_body_bytes: Annotated[Bytes, about("The largest request body.")] = 32 << 20
    response_store_bytes: Annotated[
        Annotated[int, Meta(ge=0)],
        about("Most memory that the Responses API's stored responses may take. 0 stores none."),
    ] = 256 << 20
    sse_keep_alive_seconds: Annotated[
        Count, about("A stream that is silent for this long gets a comment. 0 sends none.")
    ] = 15
    client_timeout_seconds: Annotated[
        Positive, about("A client that sends or reads nothing for this long is dropped.")
    ] = 60
    keep_alive_seconds: Annotated[
        Positive, about("How long a connection may stay idle between two requests.")
    ] = 120  # Above the 90 seconds for which proxies keep one.
    shutdown_grace_seconds: Annotated[
        Count, about("How long open requests may take to finish after SIGTERM.")
    ] = 25
    api_key: Annotated[
        tuple[Name, ...], about("Keys that clients must bring, separated by commas.")
    ] = ()
    api_key_file: Annotated[
        Name | None, about("A file with a name, a key and any limits on each line.")
    ] = None
    allowed_origins: Annotated[
        tuple[Name, ...],
        about("Web pages' origins that may call the API, separated by commas, or `*`."),
    ] = ()
    allowed_media_domains: Annotated[
        tuple[Name, ...],
        about("Hosts from which images' URLs may be fetched, each as `HOST` or `HOST:PORT`."),
    ] = ()
    ssl_certfile: Annotated[Name | None, about("A PEM certificate chain, to serve HTTPS.")] = None
    ssl_keyfile: Annotated[
        Name | None, about("Its PEM private key. Default: the one in `ssl-certfile`.")
    ] = None
    ray_address: Annotated[
        Name | None,
        about(
            "A Ray cluster to run the replicas on: its head's `HOST:PORT`, or `auto` for the one "
            "that this machine has joined. Default: a local Ray."
        ),
    ] = None
    log_format: Annotated[Literal["text", "json"], about("How log lines are written.")] = "text"
    log_level: Annotated[
        LogLevel,
        about(
            "The least serious lines that are logged.",
            "uvicorn_log_level",
            "log_verbosity",
            "verbosity",
        ),
    ] = "info"
    otlp_traces_endpoint: Annotated[
        Name | None, about("An OpenTelemetry collector, which gets a span for each request.")
    ] = None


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
    def is_list(self) -> bool:
        return isinstance(self.kinds[0], msgspec.inspect.VarTupleType)

    @property
    def is_object(self) -> bool:
        """Whether it is a JSON object, or a table in TOML."""
        return isinstance(self.kinds[0], msgspec.inspect.DictType | msgspec.inspect.StructType)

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


def options_of(settings: type[msgspec.Struct]) -> list[Option]:
    return [_option(field) for field in msgspec.structs.fields(settings)]


OPTIONS = options_of(Settings)
