"""All that a server is told: flags beat the environment, which beats the config file."""

import argparse
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from app.config.files import ConfigFiles
from app.config.listing import Listing
from app.config.settings import Settings
from app.config.sources import CONFIG_VARIABLE, Values, read_environment, read_flags
from app.config.toml_file import read_toml
from llm.errors import LoadError
from pool.settings import ModelSettings

_ORIGIN = re.compile(r"\*|null|[a-z][a-z0-9+.-]*://[^/\s*]+/?", re.IGNORECASE)


@dataclass(frozen=True)
class Deployment:
    settings: Settings  # The server's, and what its models have in common.
    models: dict[str, ModelSettings]
    names_models: bool  # Otherwise it has the default one.
    ovms_slots: dict[str, int]

    @property
    def has_replicas(self) -> bool:
        counts = (each.replicas or each.max_replicas for each in self.models.values())
        return bool(self.settings.ray_address or any(counts))


def read_deployment(
    flags: argparse.Namespace, environment: Mapping[str, str], files: ConfigFiles
) -> Deployment:
    config = flags.config or environment.get(CONFIG_VARIABLE)
    listing = _read_listing(Path(config), environment, files) if config else Listing()
    overrides = read_environment(environment) | read_flags(flags)
    given = listing.shared | overrides
    settings = Settings(**given)
    if listing.models and "model" in given:
        raise LoadError(f"{config} lists its models, so no other model can be given")
    if len(listing.models) > 1 and settings.served_model_name:
        raise LoadError(f"{config} names each of its models, so served-model-name cannot be given")
    models = {
        settings.served_model_name or name: _model_settings(listing.shared | own | overrides)
        for name, own in (listing.models or {settings.model: {}}).items()
    }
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
    ovms_slots = {settings.served_model_name or n: size for n, size in listing.ovms_slots.items()}
    return Deployment(settings, models, bool(listing.models) or "model" in given, ovms_slots)


def _read_listing(path: Path, environment: Mapping[str, str], files: ConfigFiles) -> Listing:
    file = files.read(path)
    # An editor may have been caught saving it. That must not bring up the default model.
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
