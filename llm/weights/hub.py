"""Asks the Hugging Face hub for a repository's files, and words its refusals."""

import glob
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from http import HTTPStatus
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import (
    HfApi,
    RepoFile,
    constants,
    get_session,
    hf_hub_url,
    is_offline_mode,
    snapshot_download,
)
from huggingface_hub.errors import (
    GatedRepoError,
    HfHubHTTPError,
    HFValidationError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    build_hf_headers,
    hf_raise_for_status,
)

from llm.errors import DownloadError, first_line
from llm.progress import bar_replacement
from llm.weights.hub_cache import RepoCache


class Snapshot(NamedTuple):
    """One commit of a repository. `folder` holds those of its files that have been fetched."""

    repo: str
    commit: str
    folder: Path
    names: Collection[str]

    def fetch(self, names: Collection[str]) -> None:
        """Skips the names that the commit lacks, and asks nothing if the others are here."""
        missing = [n for n in names if n in self.names and not (self.folder / n).is_file()]
        if missing:
            with _asking(self.repo, self.commit):
                patterns = list(map(glob.escape, missing))
                snapshot_download(
                    self.repo,
                    revision=self.commit,
                    allow_patterns=patterns,
                    tqdm_class=bar_replacement(),
                )

    def read_start(self, name: str, nbytes: int) -> bytes:
        """A file's first bytes. They are not kept in the cache."""
        url = hf_hub_url(self.repo, name, revision=self.commit)
        headers = build_hf_headers() | {"Range": f"bytes=0-{nbytes - 1}"}
        timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
        with (
            _asking(self.repo, self.commit),
            get_session().stream("GET", url, headers=headers, timeout=timeout) as response,
        ):
            hf_raise_for_status(response)
            return next(response.iter_bytes(nbytes), b"")  # A mirror may send the whole file.

    def sizes(self) -> dict[str, int]:
        """The bytes of each file, as the hub lists them."""
        with _asking(self.repo, self.commit):
            tree = HfApi().list_repo_tree(self.repo, revision=self.commit, recursive=True)
            return {each.path: each.size or 0 for each in tree if isinstance(each, RepoFile)}


def current_snapshot(repo: str, revision: str) -> Snapshot:
    with _asking(repo, revision):
        info = HfApi().model_info(repo, revision=revision, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    commit, names = str(info.sha), {file.rfilename for file in info.siblings or ()}
    return Snapshot(repo, commit, RepoCache(repo).snapshot_folder(commit), names)


def cached_snapshots(repo: str, revision: str) -> list[Snapshot]:
    with _asking(repo, revision):
        cache = RepoCache(repo)
        cache.remove_partial_files()
        return [
            Snapshot(repo, commit, cache.snapshot_folder(commit), set(cache.listing(commit)))
            for commit in cache.commits(revision)
        ]


@contextmanager
def _asking(repo: str, revision: str) -> Iterator[None]:
    try:
        get_session().event_hooks["response"] = [_raise_if_rate_limited]
        yield
    except Exception as error:
        raise DownloadError(_explain(error, repo, revision)) from error


def _raise_if_rate_limited(response: Any) -> None:
    """Otherwise the client sleeps until the limit is reset, five times over."""
    if response.status_code == HTTPStatus.TOO_MANY_REQUESTS:
        hf_raise_for_status(response)


def _explain(error: BaseException, repo: str, revision: str) -> str:
    # The client wraps what really happened in advice to check the connection.
    while error.__cause__ and not isinstance(error, HfHubHTTPError | HFValidationError):
        error = error.__cause__
    is_file_name = repo.lower().endswith(".gguf")
    kind = "a file" if is_file_name else "a folder"
    if isinstance(error, GatedRepoError):
        return f"{repo} is gated: accept its terms at huggingface.co/{repo} and set HF_TOKEN"
    if isinstance(error, HFValidationError):
        return f"{repo} is neither {kind} nor a model's id, such as OWNER/REPO or OWNER/REPO:QUANT"
    if isinstance(error, RepositoryNotFoundError):
        return (
            f"{repo} is neither {kind} nor a model on huggingface.co (a private one needs HF_TOKEN)"
        )
    if isinstance(error, RevisionNotFoundError):
        return f"{repo} has no branch, tag or commit {revision!r}"
    if isinstance(error, HfHubHTTPError):
        refusal = f"cannot download {repo}: {_describe_answer(error)}"
        return f"there is no such file, and {refusal}" if is_file_name else refusal
    cause = "HF_HUB_OFFLINE is set" if is_offline_mode() else first_line(error)
    return f"{repo} is not {kind}, and downloading it failed: {cause}"


def _describe_answer(error: HfHubHTTPError) -> str:
    response, said = error.response, " ".join((error.server_message or "").split())[:300]
    text = f"the hub answered {response.status_code} {response.reason_phrase}"
    text += f" ({said})" if said else ""
    if response.status_code in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
        return f"{text}; check that HF_TOKEN may read it"
    if response.status_code == HTTPStatus.TOO_MANY_REQUESTS:
        reset = re.search(r"\bt=(\d+)", response.headers.get("RateLimit", ""))
        seconds = reset[1] if reset else response.headers.get("Retry-After", "")
        return f"{text}; try again " + (f"in {seconds} seconds" if seconds.isdigit() else "later")
    return text
