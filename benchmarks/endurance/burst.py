"""Many connections at once, while another client watches /health."""

import asyncio
import resource
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from benchmarks.endurance.client import ask, chat, session, slowest_health
from benchmarks.harness import Server


async def burst(server: Server, connections: int) -> tuple[Counter[str], float]:
    """How the requests ended, and the slowest health check in seconds."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    is_over = threading.Event()

    async with session() as http:
        expected = (await ask(http, server.url, chat("Hi", max_tokens=3))).text
        bodies = (chat("Hi", max_tokens=3, stream=n % 2 == 0) for n in range(connections))
        with ThreadPoolExecutor() as threads:
            slowest = threads.submit(slowest_health, server.url, is_over)
            try:
                outcomes = await asyncio.gather(*(ask(http, server.url, body) for body in bodies))
            finally:
                is_over.set()
    return Counter(each.verdict_beside(expected) for each in outcomes), slowest.result()
