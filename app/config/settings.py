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
    host: Annotated[
        Name, about("The address to listen on. `0.0.0.0` lets other machines connect.")
    ] = "127.0.0.1"
    port: Annotated[
        Annotated[int, Meta(ge=0, le=65535)], about("The port to listen on. 0 takes any free port.")
    ] = 8000
    max_body_bytes: Annotated[Bytes, about("The largest request body that is accepted.")] = 32 << 20
    response_store_bytes: Annotated[
        Annotated[int, Meta(ge=0)],
        about(
            "The most memory that stored responses of the Responses API may take. 0 stores none."
        ),
    ] = 256 << 20
    sse_keep_alive_seconds: Annotated[
        Count,
        about(
            "A stream that is silent for this long gets a comment line, which keeps proxies from "
            "closing it. 0 sends none."
        ),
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
        tuple[Name, ...],
        about(
            "The API keys that clients must send, separated by commas. Without a key, anyone who "
            "can reach the port may use it."
        ),
    ] = ()
    api_key_file: Annotated[
        Name | None, about("A file of API keys. Each line has a name, a key and any limits.")
    ] = None
    allowed_origins: Annotated[
        tuple[Name, ...],
        about(
            "The origins of web pages that may call the API, separated by commas. `*` allows all."
        ),
    ] = ()
    allowed_media_domains: Annotated[
        tuple[Name, ...],
        about(
            "The hosts from which the server may fetch images by URL, each as `HOST` or "
            "`HOST:PORT`."
        ),
    ] = ()
    ssl_certfile: Annotated[
        Name | None, about("A PEM certificate chain. With it, the server speaks HTTPS.")
    ] = None
    ssl_keyfile: Annotated[
        Name | None,
        about("The certificate's PEM private key. Default: the key in `--ssl-certfile`."),
    ] = None
    ray_address: Annotated[
        Name | None,
        about(
            "The Ray cluster to run the replicas on. Give its head's `HOST:PORT`, or `auto` for "
            "the cluster that this machine has joined. Default: a local Ray."
        ),
    ] = None
    log_format: Annotated[
        Literal["text", "json"], about("Whether log lines are plain text or JSON objects.")
    ] = "text"
    log_level: Annotated[
        LogLevel,
        about(
            "The least serious level that is logged: debug, info, warning, error or critical. "
            "llama.cpp's numbers work too.",
            "uvicorn_log_level",
            "log_verbosity",
            "verbosity",
        ),
    ] = "info"
    otlp_traces_endpoint: Annotated[
        Name | None,
        about("The address of an OpenTelemetry collector, which gets a span for each request."),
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

# The sections of --help and of docs/settings.md. `config` is a flag but no setting.
GROUPS = {
    "The ten that most people need": (
        "model",
        "host",
        "port",
        "api_key",
        "served_model_name",
        "max_model_len",
        "max_num_seqs",
        "quantization",
        "device",
        "config",
    ),
    "The model": (
        "revision",
        "dtype",
        "runner",
        "language_model_only",
        "lora_modules",
    ),
    "Prompts and replies": (
        "chat_template",
        "default_chat_template_kwargs",
        "trust_request_chat_template",
        "override_generation_config",
        "max_reply_tokens",
        "logits_processor",
    ),
    "Memory and caches": (
        "kv_cache_memory_bytes",
        "gpu_memory_utilization",
        "kv_cache_dtype",
        "prompt_cache_dir",
        "prompt_cache_bytes",
    ),
    "Hardware and speed": (
        "threads",
        "tensor_parallel_size",
        "backend",
        "instruction_set",
        "max_num_batched_tokens",
        "speculation",
        "draft_model",
        "draft_quantization",
    ),
    "Captured graphs": ("max_graph_capture_tokens", "graph_memory_bytes", "enforce_eager"),
    "Slots and the waiting line": ("graph_queue_size", "max_waiting", "max_wait_seconds"),
    "Access": (
        "api_key_file",
        "allowed_origins",
        "allowed_media_domains",
        "ssl_certfile",
        "ssl_keyfile",
    ),
    "Sizes and timeouts": (
        "max_body_bytes",
        "response_store_bytes",
        "sse_keep_alive_seconds",
        "client_timeout_seconds",
        "keep_alive_seconds",
        "shutdown_grace_seconds",
        "max_step_seconds",
    ),
    "Replicas": (
        "replicas",
        "max_replicas",
        "target_ongoing_requests",
        "spare_wait_seconds",
        "ray_address",
    ),
    "Logs and traces": ("log_format", "log_level", "otlp_traces_endpoint"),
}
