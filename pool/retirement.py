"""Lets the models that take no more requests finish, and frees their memory."""

import asyncio
import gc
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

from llm.hardware import return_freed_memory
from llm.memory.ledger import Ledger
from pool.local_model import LocalModel

POLL_SECONDS = 0.05


class Retirement:
    """A model's memory lasts as long as any reference to it, so a caller must keep none."""

    def __init__(self, ledger: Ledger, loader: ThreadPoolExecutor, loading: asyncio.Lock) -> None:
        """`loader` is the ledger's thread, and `loading` is held while a load uses it."""
        self.models: set[LocalModel] = set()  # Those whose engines still run.
        self.has_failed = False
        self._ledger = ledger
        self._loader = loader
        self._loading = loading
        self._tasks: dict[asyncio.Task[None], str] = {}  # With the kind of device.
        # One thread, since a garbage collection does nothing while another is running.
        self._collector = ThreadPoolExecutor(1, "collector")

    @property
    def count(self) -> int:
        """How many are not yet freed."""
        return len(self._tasks)

    def add(self, local: LocalModel) -> None:
        self.models.add(local)
        task = asyncio.create_task(self._retire(local))
        self._tasks[task] = local.device.kind
        task.add_done_callback(self._tasks.pop)

    def are_idle_on(self, devices: Collection[str]) -> bool:
        return all(local.is_idle for local in self.models if local.device.kind in devices)

    async def wait_until_freed(self, devices: Collection[str]) -> None:
        await asyncio.gather(*(task for task, kind in self._tasks.items() if kind in devices))

    async def free_memory(self) -> None:
        """That of models which nothing uses any more."""
        await asyncio.get_running_loop().run_in_executor(self._collector, gc.collect)
        await asyncio.to_thread(return_freed_memory)

    async def _retire(self, local: LocalModel) -> None:
        while not local.is_idle:
            await asyncio.sleep(POLL_SECONDS)
        await local.__aexit__()
        self.has_failed |= local.has_failed
        self.models.remove(local)
        device, account, last_reference = local.device, local.account, [local]
        del local
        await asyncio.sleep(POLL_SECONDS)  # For its last handlers and threads to let go.
        # No load may plan on a card between the account's end and that of its memory.
        async with self._loading if device.is_accelerator else nullcontext():
            self._ledger.close(account)
            await asyncio.to_thread(last_reference.clear)  # Unmapping large weights takes seconds.
            await self.free_memory()
            await asyncio.to_thread(device.release_unused_memory)
        self._loader.submit(self._ledger.regrow_caches)
