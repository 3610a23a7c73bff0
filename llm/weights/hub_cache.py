"""One repository's folder in the Hugging Face cache, which other programs share."""

import re
import secrets
from contextlib import suppress
from pathlib import Path

from huggingface_hub import constants, get_cached_repo_tree
from huggingface_hub.errors import CachedRepoTreeNotFoundError
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils import WeakFileLock  # type: ignore[attr-defined]

_COMMIT = re.compile("[0-9a-f]{40}")
_LOCK_SECONDS = 0.01


class RepoCache:
    def __init__(self, repo: str) -> None:
        self._repo = repo
        root = Path(constants.HF_HUB_CACHE).expanduser().resolve()
        self._folder = root / repo_folder_name(repo_id=repo, repo_type="model")
        self._locks = root / ".locks" / self._folder.name

    def snapshot_folder(self, commit: str) -> Path:
        return self._folder / "snapshots" / commit

    def commits(self, revision: str) -> list[str]:
        """The cached commits that may stand for a revision, the best first.

        Another program may have moved `main` to a commit that it never finished fetching. So for
        `main`, those that no branch or tag names are candidates too, the last fetched first.
        """
        refs = self._refs()
        commits = [refs.get(revision, revision)]
        if revision == constants.DEFAULT_REVISION:
            folders = sorted(self._folder.glob("snapshots/*"), key=lambda x: -x.stat().st_mtime_ns)
            commits += [each.name for each in folders if each.name not in refs.values()]
        return list(filter(_COMMIT.fullmatch, commits))

    def listing(self, commit: str) -> list[str]:
        """All of a commit's files if their list was saved, and otherwise those that are here."""
        try:
            return [file.path for file in get_cached_repo_tree(self._repo, revision=commit)]
        except CachedRepoTreeNotFoundError:
            return list(_files_in(self.snapshot_folder(commit)))

    def is_at(self, revision: str, commit: str) -> bool:
        return commit in (revision, self._refs().get(revision))

    def set_ref(self, revision: str, commit: str) -> None:
        """Lets a start without the hub find the commit. A read-only cache stays as it is."""
        if self.is_at(revision, commit):
            return
        ref, scratch = self._folder / "refs" / revision, self._folder / secrets.token_hex()
        with suppress(OSError):
            ref.parent.mkdir(parents=True, exist_ok=True)
            scratch.write_text(commit)
            scratch.replace(ref)

    def remove_partial_files(self) -> None:
        """The hub's client never resumes what a stopped process left. A live one holds a lock."""
        for path in self._folder.glob("blobs/*.*.incomplete"):
            lock = self._locks / f"{path.name.partition('.')[0]}.lock"
            with suppress(OSError), WeakFileLock(lock, timeout=_LOCK_SECONDS):
                path.unlink()

    def _refs(self) -> dict[str, str]:
        files = _files_in(self._folder / "refs")
        return {name: path.read_text(errors="replace").strip() for name, path in files.items()}


def _files_in(folder: Path) -> dict[str, Path]:
    return {x.relative_to(folder).as_posix(): x for x in folder.rglob("*") if x.is_file()}
