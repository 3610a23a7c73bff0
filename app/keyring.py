"""The API keys in force. They follow their file at once, whatever the models are doing."""

import logging

from app.config.files import ConfigFiles
from app.config.keys import read_keys
from app.config.settings import Settings
from llm.errors import LoadError

log = logging.getLogger(__name__)


class Keyring:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._files = ConfigFiles()
        self.keys = read_keys(settings, self._files)

    def update(self, settings: Settings) -> None:
        keys = read_keys(settings, self._files)
        if self.keys and not keys:
            raise LoadError("no API key is left; restart to serve without any")
        self._settings, self.keys = settings, keys

    async def watch(self) -> None:
        while True:
            await self._files.changed()
            self._files.forget()
            try:
                self.update(self._settings)
            except LoadError as error:
                log.error("The old API keys stay in force: %s", error)
            else:
                log.info("API keys in force: %d", len(self.keys))
