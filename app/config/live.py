"""Holds the settings, API keys and certificate, which are read at start and at each reload."""

from collections.abc import Callable

from app.config import tls
from app.config.files import ConfigFiles
from app.config.keys import BadKeyError, read_keys
from app.config.resolved import ResolvedConfig
from llm.errors import LoadError


class LiveConfig:
    def __init__(self, read: Callable[[ConfigFiles], ResolvedConfig]) -> None:
        self._read = read
        self.files = ConfigFiles()
        self.first = self.latest = read(self.files)
        self.keys = read_keys(self.first.settings, self.files)
        # Once true it stays true, so that a server whose keys are all lost does not become open.
        self.requires_key = bool(self.keys)
        self.tls = tls.tls_context(self.first.settings)

    def read_again(self) -> None:
        """Reads everything again. The key file takes effect even if the config file is broken."""
        self.files.forget()
        try:
            resolved = self._read(self.files)
            if self.first.names_models and not resolved.names_models:
                raise LoadError("it names no model any more")
            if resolved.has_replicas != self.first.has_replicas:
                raise LoadError("moving to replicas or away from them needs a restart")
            self.latest = resolved
        finally:
            self._read_keys_again()
        tls.renew(self.tls, self.first.settings)

    def _read_keys_again(self) -> None:
        try:
            keys = read_keys(self.latest.settings, self.files)
            if self.requires_key and not keys:
                raise LoadError("no API key is left; restart to serve without any")
            self.keys = keys
        except BadKeyError as error:
            self.keys = error.good_keys  # A bad line must not keep a revoked key alive.
            working = f"only the keys of the good lines work now ({len(self.keys)})"
            raise LoadError(f"{error}; {working}") from error
        except LoadError as error:
            raise LoadError(f"{error}; the keys from before still work") from error
        finally:
            if self.keys:
                self.requires_key = True
