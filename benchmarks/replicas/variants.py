"""`hotslot serve` with another router or replica, for which it has no flag."""

import os
import pkgutil
import sys
from contextlib import AbstractContextManager

from app import cli
from benchmarks.harness import SMOL, Server, launched
from pool.cluster.environment import prepare_for_ray


def serving_with(part: str, class_name: str, *flags: str) -> AbstractContextManager[Server]:
    command = [sys.executable, "-m", __name__, part, class_name, "serve", SMOL, "--port", "0"]
    return launched([*command, "--speculation", "off", *flags])


def main() -> None:
    prepare_for_ray(os.environ, is_local=True)
    from pool.cluster.deployment import Deployer

    setattr(Deployer, sys.argv.pop(1), pkgutil.resolve_name(sys.argv.pop(1)))
    cli.main()


if __name__ == "__main__":
    main()
