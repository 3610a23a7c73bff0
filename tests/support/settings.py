"""What `hotslot serve` would make of some arguments and an environment."""

from app.cli.commands import build_parser
from app.config.files import ConfigFiles
from app.config.resolved import resolve_config
from app.config.sources import with_dashed_flags


def resolved_config(*arguments, **environment):
    flags = build_parser().parse_args(with_dashed_flags(["serve", *map(str, arguments)]))
    return resolve_config(flags, environment, ConfigFiles())
