"""What replay, the bypass and the graph queue each gain or cost: python -m benchmarks.graphs"""

import asyncio
import time
from functools import partial
from statistics import median

from benchmarks.harness import SMOL, Figures, alternate, markdown, serving
from llm.frontend.request import Chat, Message, Request
from pool.local_model import LocalModel
from pool.settings import ModelSettings

ROUNDS = 3
REQUESTS = 300


def with_graphs(workloads: str, *flags: str) -> Figures:
    with serving(SMOL, *flags) as server:
        figures = server.bench(workloads)
        graphs = server.metric("graph_bytes") / 1e6
        return figures | {"graphs": graphs, "peak": server.peak_resident_mb()}


def with_pool(size: int) -> Figures:
    """Without HTTP, whose noise would hide the difference."""

    async def measure() -> Figures:
        request = Request(prompts=(Chat((Message("user", "Hi"),)),), max_tokens=1)
        lease_times, request_times = [], []
        async with LocalModel.load(ModelSettings(model=SMOL, graph_queue_size=size)) as model:
            for _ in range(REQUESTS):
                started = time.perf_counter()
                with model.queue.enter() as ticket:
                    await model.queue.lease(ticket)
                leased = time.perf_counter()
                async for _ in model.generate(request):
                    pass
                lease_times.append(leased - started)
                request_times.append(time.perf_counter() - leased)
        return {"lease": 1e6 * median(lease_times), "request": 1e3 * median(request_times)}

    return asyncio.run(measure())


def main() -> None:
    replay = {
        "Replay": partial(with_graphs, "solo,chat"),
        "Eager (`--enforce-eager`)": partial(with_graphs, "solo,chat", "--enforce-eager"),
    }
    columns = {"solo.decode_tok_s": "`solo`, tokens/s", "chat.output_tok_s": "`chat`, tokens/s"}
    print(markdown(alternate(replay, ROUNDS), columns))

    limit = "--max-graph-capture-tokens"
    bypass = {f"`{limit} {n}`": partial(with_graphs, "long", limit, n) for n in ("8192", "256")}
    columns = {
        "graphs": "Graphs, MB",
        "peak": "Peak resident, MB",
        "long.first_token_s": "`long`, s",
    }
    print(markdown(alternate(bypass, ROUNDS), columns))

    pool = {"Pooled": partial(with_pool, 32), "Fresh context": partial(with_pool, 0)}
    columns = {"lease": "Lease and release, µs", "request": "One-token request, ms"}
    print(markdown(alternate(pool, ROUNDS), columns))


if __name__ == "__main__":
    main()
