"""Fetches a model's files from the Hugging Face hub."""

from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, is_offline_mode, snapshot_download
from huggingface_hub.errors import GatedRepoError, HFValidationError, RepositoryNotFoundError

from llm.errors import LoadError, first_line


class Snapshot:
    def __init__(self, model: str) -> None:
        self._model = model
        self._commit: str | None = None

    def download(self, patterns: list[str]) -> Path:
        model = self._model
        try:
            # Every file comes from the commit that config.json came from.
            self._commit = self._commit or Path(hf_hub_download(model, "config.json")).parent.name
            chosen: dict[str, Any] = {"allow_patterns": patterns, "ignore_patterns": "*/*"}
            return Path(snapshot_download(model, revision=self._commit, **chosen))
        except GatedRepoError:
            raise LoadError(
                f"{model} is gated: accept its terms at huggingface.co/{model} and set HF_TOKEN"
            ) from None
        except (RepositoryNotFoundError, HFValidationError):
            raise LoadError(
                f"{model} is neither a folder nor a model on huggingface.co "
                "(a private one needs HF_TOKEN)"
            ) from None
        except Exception as error:
            cause = "HF_HUB_OFFLINE is set" if is_offline_mode() else first_line(error)
            raise LoadError(
                f"{model} is not a folder, and downloading it failed: {cause}"
            ) from error
