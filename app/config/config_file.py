"""The contents of a config file, whatever its format."""

from dataclasses import dataclass, field

from app.config.sources import Values


@dataclass(frozen=True)
class ConfigFile:
    shared: Values = field(default_factory=dict)  # For the server, and for every model.
    models: dict[str, Values] = field(default_factory=dict)
    # For models from OVMS's files: the size of the graph queue there, or 0 for none.
    ovms_slots: dict[str, int] = field(default_factory=dict)
