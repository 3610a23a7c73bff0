"""What the flags, the environment and the files say, read at start and again at each reload."""

from collections.abc import Callable

from app.config import tls
from app.config.deployment import Deployment
from app.config.files import ConfigFiles
from app.config.keys import read_keys
from llm.errors import LoadError


class Configuration:
    def __init__(self, read: Callable[[ConfigFiles], Deployment]) -> None:
        self._read = read
        self.files = ConfigFiles()
        self.first = self.latest = read(self.files)
        self.keys = read_keys(self.first.settings, self.files)
        self.tls = tls.tls_context(self.first.settings)

    def read_again(self) -> None:
        """Keys take effect here, and the key file's even if the config file is broken."""
        self.files.forget()
        try:
            deployment = self._read(self.files)
            if self.first.names_models and not deployment.names_models:
                raise LoadError("it names no model any more")
            if deployment.has_replicas != self.first.has_replicas:
                raise LoadError("moving to replicas or away from them needs a restart")
            self.latest = deployment
        finally:
            keys = read_keys(self.latest.settings, self.files)
            if self.keys and not keys:
                raise LoadError("no API key is left; restart to serve without any")
            self.keys = keys
        tls.renew(self.tls, self.first.settings)
