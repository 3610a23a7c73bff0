"""Merges the settings: flags beat the environment, which beats the config file."""

import argparse
import ipaddress
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from yarl import URL

from app.config.config_file import ConfigFile
from app.config.files import ConfigFiles
from app.config.names import own_name, refuse_shared_names, with_table_name, with_trailing_model
from app.config.settings import Settings
from app.config.sources import CONFIG_VARIABLE, Values, read_environment, read_flags
from app.config.toml_file import read_toml
from llm.errors import LoadError
from pool.settings import ModelSettings

_HOST_AND_PORT = re.compile(r"([\w.-]+|\[[0-9a-fA-F:]+\])(:[0-9]{1,5})?")
_ORIGIN = re.compile(r"\*|null|[a-z][a-z0-9+.-]*://[^/\s*]+/?", re.IGNORECASE)
# A repository's id or a file's name. No key in hexadecimal or base64 looks like this.
_MODEL_NAME = re.compile(r"(?=.*[-._]).*/.*|.*\.gguf", re.IGNORECASE)


@dataclass(frozen=True)
class ResolvedConfig:
    settings: Settings  # The server's own settings, and those that its models share.
    models: dict[str, ModelSettings]
    names_models: bool  # False if the default model is served because none was named.
    ovms_slots: dict[str, int]  # See ConfigFile.

    @property
    def adapter_bases(self) -> dict[str, str]:
        """The own name of each adapter's model, by the adapter's name."""
        return {name: own for own, each in self.models.items() for name in each.lora_modules or ()}

    @property
    def has_replicas(self) -> bool:
        counts = (each.replicas or each.max_replicas for each in self.models.values())
        return bool(self.settings.ray_address or any(counts))


def resolve_config(
    flags: argparse.Namespace, environment: Mapping[str, str], files: ConfigFiles
) -> ResolvedConfig:
    path = flags.config or environment.get(CONFIG_VARIABLE)
    config_file = _read_config_file(Path(path), environment, files) if path else ConfigFile()
    from_environment, from_flags = read_environment(environment), read_flags(flags)
    if flags.served_model_name:  # Not for llama-server's --alias, whose names are one word.
        from_flags = with_trailing_model(from_flags, config_file, from_environment)
    overrides = from_environment | from_flags
    given = config_file.shared | overrides
    settings = Settings(**given)
    if "model" not in given and not config_file.models:
        _refuse_model_as_key(flags.api_key or [])
    if config_file.models and "model" in given:
        raise LoadError(f"{path} lists its models, so no other model can be given")
    if len(config_file.models) > 1 and settings.served_model_name:
        raise LoadError(
            f"{path} names each of its models, so served-model-name belongs in a model's table"
        )
    listed = {
        name: _model_settings(config_file.shared | with_table_name(name, own) | overrides)
        for name, own in (config_file.models or {settings.model: {}}).items()
    }
    refuse_shared_names(listed, path)
    models = {own_name(name, each): each for name, each in listed.items()}
    for fewest, most in (model.replica_range for model in models.values()):
        if fewest > most:
            raise LoadError(f"max-replicas is {most}, below the {fewest} replicas")
    if any(each.target_ongoing_requests and not each.max_replicas for each in models.values()):
        raise LoadError("target-ongoing-requests is for autoscaling, so it needs max-replicas")
    if "://" in (settings.ray_address or ""):
        raise LoadError("ray-address must be the head's HOST:PORT, or auto, not a URL")
    for origin in settings.allowed_origins:
        if not _ORIGIN.fullmatch(origin):
            raise LoadError(f"allowed-origins has {origin!r}; write one as https://example.com")
    for domain in settings.allowed_media_domains:
        if not _is_host(domain):
            example = "example.com or example.com:8080"
            raise LoadError(f"allowed-media-domains has {domain!r}; write one as {example}")
    ovms_slots = {own_name(n, listed[n]): size for n, size in config_file.ovms_slots.items()}
    return ResolvedConfig(
        settings=settings,
        models=models,
        names_models=bool(config_file.models) or "model" in given,
        ovms_slots=ovms_slots,
    )


def _is_host(domain: str) -> bool:
    """Whether it is a host, with or without a port, that a URL can have."""
    try:
        url = URL(f"//{domain}")
        if domain.startswith("["):
            ipaddress.IPv6Address(url.host)
        return bool(_HOST_AND_PORT.fullmatch(domain)) and url.explicit_port != 0
    except ValueError:
        return False


def _refuse_model_as_key(keys: list[str]) -> None:
    """In `--api-key KEY MODEL`, argparse takes the model for one more key."""
    # Path.exists would raise for a key that is too long to be a file's name.
    if len(keys) > 1 and (_MODEL_NAME.fullmatch(keys[-1]) or os.access(keys[-1], os.F_OK)):
        raise LoadError(
            "--api-key takes several keys, and the last looks like a model; put MODEL before it"
        )


def _read_config_file(path: Path, environment: Mapping[str, str], files: ConfigFiles) -> ConfigFile:
    file = files.read(path)
    # An editor may be halfway through saving the file, which must not load the default model.
    if not file.text.strip():
        raise LoadError(f"{path} is empty")
    if path.suffix.lower() not in (".json", ".pbtxt"):
        return read_toml(file)
    # These import protobuf, which no other start should wait for.
    from app.ovms.config import read_ovms_config
    from app.ovms.graph import read_graph

    if path.suffix.lower() == ".json":
        return read_ovms_config(file, files, environment)
    folder = path.parent if path.parent.name.strip(".") else path.parent.resolve()
    return read_graph(file, folder.name, environment)


def _model_settings(values: Values) -> ModelSettings:
    return ModelSettings(
        **{k: v for k, v in values.items() if k in ModelSettings.__struct_fields__}
    )
