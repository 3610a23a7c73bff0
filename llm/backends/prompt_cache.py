"""Opens the prompt cache for a loaded model, keyed by everything that decides its cached bits."""

import hashlib
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import torch

import llm
from llm.backends.cpu.backend import CpuBackend
from llm.cache.disk import SHORTEST_TOKENS, Storage
from llm.cache.files import CacheFolder
from llm.errors import LoadError
from llm.models.config import ModelConfig
from llm.runner.backend import Backend
from llm.settings import EngineSettings
from llm.weights.checkpoint import Checkpoint

log = logging.getLogger(__name__)

DEFAULT_BUDGET = 16 * 2**30

# Every other setting is part of the key, so a new one causes misses rather than wrong hits.
_SETTINGS_THAT_KEEP_THE_BITS = {
    # These count by what they resolve to.
    "model",
    "revision",
    "device",
    "backend",
    "instruction_set",
    # An adapter is part of the digests of the pages that it computes.
    "lora_modules",
    # These change only how work is batched, or which tokens are asked for.
    "speculation",
    "draft_model",
    "draft_quantization",
    "threads",
    "max_model_len",
    "max_reply_tokens",
    "max_num_seqs",
    "max_num_batched_tokens",
    "kv_cache_memory_bytes",
    "gpu_memory_utilization",
    "max_graph_capture_tokens",
    "graph_memory_bytes",
    "enforce_eager",
    "chat_template",
    "default_chat_template_kwargs",
    "override_generation_config",
    "logits_processor",
    "prompt_cache_dir",
    "prompt_cache_bytes",
}

# A digest of weights is small and slow to make again. A time in 2116 has it evicted last.
_EVICTED_LAST_NS = 2**62
_DIGEST_BYTES = 32
_NOT_WEIGHTS = (".json", ".jinja", ".txt", ".model")


class _Stamp(NamedTuple):
    inode: int
    size: int
    modified_ns: int
    changed_ns: int  # Unlike the time of modification, no program can set it back.


class PromptCacheLoader:
    """Made before the back end reads the weights, so that it notices if they change meanwhile."""

    def __init__(
        self, settings: EngineSettings, checkpoint: Checkpoint, projector: Path | None = None
    ) -> None:
        assert settings.prompt_cache_dir
        try:
            path = Path(settings.prompt_cache_dir).expanduser().absolute()
        except RuntimeError:
            raise LoadError(f"prompt-cache-dir {settings.prompt_cache_dir}: no such user") from None
        self.folder = CacheFolder(path, settings.prompt_cache_bytes or DEFAULT_BUDGET)
        self._settings = settings
        checkpoint.fetch_weights()
        weights = [*filter(_decides_weights, checkpoint.files()), *filter(None, [projector])]
        self._stamps = {each: _stamp(each) for each in sorted(weights)}

    def storage(
        self, config: ModelConfig, backend: Backend[Any], processor: dict[str, Any] | None = None
    ) -> Storage:
        """`processor` holds the settings by which images are resized, if the model reads any."""
        assert isinstance(backend, CpuBackend)  # Choosing any other has refused the setting.
        layout = backend.cache_layout
        least = layout.sequence_pages(SHORTEST_TOKENS, SHORTEST_TOKENS) * layout.page_bytes
        if self.folder.budget <= least:
            raise LoadError(
                f"prompt-cache-bytes is {self.folder.budget}, but this model needs more than "
                f"{least} to save even {SHORTEST_TOKENS} tokens"
            )
        facts = {
            "weights": [self._weights_digest(path) for path in self._stamps],
            "config": config.whole.to_json_string(use_diff=False),
            "settings": {
                name: getattr(self._settings, name)
                for name in EngineSettings.__struct_fields__
                if name not in _SETTINGS_THAT_KEEP_THE_BITS
            },
            "images": None if processor is None else [processor, version("pillow")],
            "instruction set": backend.instruction_set,
            "layout": [layout.page_bytes, *layout.placements.values()],
            "code": code_digest(),
            # These compute the RoPE tables and prepare the weights.
            "libraries": [*map(version, ("numpy", "torch", "transformers"))],
            "torch's instruction set": torch.backends.cpu.get_cpu_capability(),
        }
        fingerprint = hashlib.sha256(msgspec.json.encode(facts)).digest()
        return Storage(folder=self.folder, fingerprint=fingerprint, memory=backend.cache_memory)

    def _weights_digest(self, path: Path) -> bytes:
        """Hashes a file's content, unless an earlier start has done so since it last changed.

        So a copy of the weights, or a `touch`, costs one more pass over them and no cached prompt.
        """
        stamp = self._stamps[path]
        name = hashlib.sha256(repr((str(path.resolve()), stamp.inode)).encode()).digest()
        stamp_digest = hashlib.sha256(repr(stamp).encode()).digest()
        saved_stamp, digest = bytearray(_DIGEST_BYTES), bytearray(_DIGEST_BYTES)
        buffers = [memoryview(saved_stamp), memoryview(digest)]
        is_known = self.folder.read(name, buffers) and saved_stamp == stamp_digest
        if not is_known:
            log.info("Hashing %s for the prompt cache", path.name)
            saved_stamp[:], digest[:] = stamp_digest, _file_digest(path)
        if _stamp(path) != stamp:
            raise LoadError(f"{path} changed while it was loading")
        if not is_known:
            self.folder.write(name, buffers, _EVICTED_LAST_NS)
        return bytes(digest)


@cache
def code_digest(package: Path = Path(llm.__file__).parent) -> bytes:
    """Names this build: its Python, and its compiled kernels. A version number would not."""
    paths = sorted(path for path in package.rglob("*") if path.suffix in (".py", ".so"))
    return hashlib.sha256(b"".join(map(_file_digest, paths))).digest()


def _decides_weights(path: Path) -> bool:
    """Some quantized checkpoints say how to read their tensors in a JSON file of their own."""
    return path.suffix not in _NOT_WEIGHTS or "quant" in path.name


def _stamp(path: Path) -> _Stamp:
    with _reading(path):
        status = path.stat()
    return _Stamp(
        inode=status.st_ino,
        size=status.st_size,
        modified_ns=status.st_mtime_ns,
        changed_ns=status.st_ctime_ns,
    )


def _file_digest(path: Path) -> bytes:
    with _reading(path), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise LoadError(f"cannot read {path}: {error.strerror}") from error
