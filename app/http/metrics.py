"""Prometheus metrics: vLLM's names under our prefix, and those of the graphs and the pool."""

import time
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing

from prometheus_client import CollectorRegistry, Histogram, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from llm.events import Event, Finished, Token
from pool.service import ModelService

_SECONDS = [scale * 10.0**power for power in range(-3, 3) for scale in (1, 2, 4, 7)]


class Metrics(Collector):
    def __init__(self, model: ModelService, model_name: str) -> None:
        self._model = model
        self._model_name = model_name
        self.registry = CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)
        self._first_token = self._histogram("time_to_first_token", "From arrival to first token.")
        self._between_tokens = self._histogram("inter_token_latency", "Between two tokens.")
        self._whole_request = self._histogram("e2e_request_latency", "From arrival to the end.")

    async def timed(
        self, batches: AsyncGenerator[list[Event], None]
    ) -> AsyncGenerator[list[Event], None]:
        """Passes a request's events on, timing them."""
        arrived = time.perf_counter()
        latest: dict[int, float] = {}
        async with aclosing(batches):
            async for events in batches:
                now = time.perf_counter()
                for event in events:
                    if isinstance(event, Token):
                        is_first = event.choice not in latest
                        histogram = self._first_token if is_first else self._between_tokens
                        histogram.observe(now - latest.get(event.choice, arrived))
                        latest[event.choice] = now
                    elif isinstance(event, Finished):
                        self._whole_request.observe(now - arrived)
                yield events

    def collect(self) -> Iterator[Metric]:
        stats = self._model.stats()
        engine = stats.engine
        waiting = engine.waiting + stats.waiting_for_slot
        gauge, counter = GaugeMetricFamily, CounterMetricFamily
        for kind, name, description, value in (
            (gauge, "num_requests_running", "Requests in the batch.", engine.running),
            (gauge, "num_requests_waiting", "Requests waiting for a slot or a turn.", waiting),
            (gauge, "kv_cache_usage_perc", "From 0 to 1.", engine.blocks_used / engine.blocks),
            (gauge, "graph_bytes", "Memory that captured graphs own.", engine.graph_bytes),
            (counter, "graph_captures", "Graphs captured.", engine.graph_captures),
            (counter, "graph_evictions", "Graphs that made way.", engine.graph_evictions),
            (counter, "prompt_tokens", "Prompt tokens, cached or not.", engine.prompt_tokens),
            (counter, "generation_tokens", "Tokens generated.", engine.generation_tokens),
            (counter, "prefix_cache_queries", "Tokens looked up.", engine.prefix_cache_queries),
            (counter, "prefix_cache_hits", "Tokens found.", engine.prefix_cache_hits),
            (counter, "num_preemptions", "Requests set aside for blocks.", engine.preemptions),
            (counter, "spec_decode_num_draft_tokens", "Tokens guessed.", engine.draft_tokens),
            (
                counter,
                "spec_decode_num_accepted_tokens",
                "Guessed right.",
                engine.accepted_draft_tokens,
            ),
            (counter, "slots_built", "Execution contexts built.", stats.slots_built),
        ):
            family = kind(f"hotslot_{name}", description, labels=["model_name"])
            family.add_metric([self._model_name], value)
            yield family

        slots = gauge("hotslot_slots", "Slots of the graph queue.", labels=["model_name", "state"])
        slots.add_metric([self._model_name, "free"], stats.slots_free)
        slots.add_metric([self._model_name, "busy"], stats.slots_busy)
        yield slots
        steps = counter("hotslot_steps", "Engine steps.", labels=["model_name", "phase", "path"])
        for phase, paths in engine.steps.items():
            for path, count in paths.items():
                steps.add_metric([self._model_name, phase, path], count)
        yield steps

    def _histogram(self, name: str, description: str) -> Histogram:
        return Histogram(
            f"hotslot_{name}_seconds",
            description,
            ["model_name"],
            buckets=[round(bound, 3) for bound in _SECONDS],
            registry=self.registry,
        ).labels(self._model_name)
