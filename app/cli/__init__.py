"""The `hotslot` command and its subcommands."""

from app.cli.commands import main

__all__ = ["main"]
