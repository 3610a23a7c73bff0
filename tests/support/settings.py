"""What `hotslot serve` would make of some arguments and an environment."""

from app.cli import build_parser
from app.config.deployment import read_deployment
from app.config.files import ConfigFiles
from app.config.sources import with_dashed_flags


def deployment(*arguments, **environment):
    flags = build_parser().parse_args(with_dashed_flags(["serve", *map(str, arguments)]))
    return read_deployment(flags, environment, ConfigFiles())
