"""Prometheus metrics of requests. vLLM's names are used where it has one."""

import time
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector

from app.http.model_metrics import ModelMetrics
from app.http.record import Record
from app.state import ServerState
from llm.frontend.events import Event, Finished, Started, Token

_SECONDS = [round(scale * 10.0**power, 3) for power in range(-3, 3) for scale in (1, 2, 4, 7)]
_TOKENS = [scale * 10**power for power in range(7) for scale in (1, 2, 5)]
# vLLM's engine knows nothing of calls, so a reply that makes some has stopped.
_VLLM_REASONS = {"stop": "stop", "length": "length", "tool_calls": "stop"}


class Metrics:
    def __init__(self, state: ServerState) -> None:
        self.registry = CollectorRegistry()
        self.registry.register(ModelMetrics(state))
        ProcessCollector(registry=self.registry)
        self._histograms: list[Histogram] = []
        self._slot_wait = self._histogram("request_queue_time", "From arrival to a slot.")
        self._first_token = self._histogram("time_to_first_token", "From arrival to first token.")
        self._between_tokens = self._histogram("inter_token_latency", "Between two tokens.")
        self._whole_request = self._histogram("e2e_request_latency", "From arrival to the end.")
        self._prefill = self._histogram("request_prefill_time", "From first step to first token.")
        self._decode = self._histogram("request_decode_time", "From first token to last.")
        self._prompt_sizes = self._token_histogram("request_prompt_tokens", "Cached or not.")
        self._reply_sizes = self._token_histogram("request_generation_tokens", "Of one choice.")
        self._successes = self._counter(
            "request_success", "Choices finished.", "model_name", "finished_reason"
        )
        self._requests = self._counter("http_requests", "Requests ended.", "route", "status")
        self._key_requests = self._counter("key_requests", "By API key.", "key", "model_name")
        self._key_tokens = self._counter("key_tokens", "By API key.", "key", "model_name", "kind")
        # So that a rate can start from zero.
        for name in [*state.catalog.models, *state.adapter_bases]:
            for histogram in self._histograms:
                histogram.labels(name)
            for reason in _VLLM_REASONS.values():
                self._successes.labels(name, reason)

    async def observed(
        self, batches: AsyncGenerator[list[Event], None], record: Record
    ) -> AsyncGenerator[list[Event], None]:
        """Passes a request's events on, timing and counting them."""
        between_tokens, counts = self._between_tokens.labels(record.model), record.counts
        latest: dict[int, float] = {}
        async with aclosing(batches):
            async for events in batches:
                now = time.perf_counter()
                arrived: dict[int, int] = {}  # Tokens, by choice.
                for event in events:
                    if isinstance(event, Token):
                        counts["completion_tokens"] += 1
                        if not latest:
                            record.mark("first_token")
                        if event.choice in latest:
                            arrived[event.choice] = arrived.get(event.choice, 0) + 1
                        else:
                            self._first_token.labels(record.model).observe(now - record.arrived)
                            latest[event.choice] = now
                    elif isinstance(event, Started):
                        counts["prompt_tokens"] = event.prompt_tokens
                        counts["cached_tokens"] = counts["completion_tokens"] = 0
                        record.finish_reasons.clear()
                        self._slot_wait.labels(record.model).observe(record.mark("slot"))
                    elif isinstance(event, Finished):
                        self._count_choice(event, record, now)
                for choice, count in arrived.items():  # Tokens that come together share the wait.
                    for _ in range(count):
                        between_tokens.observe((now - latest[choice]) / count)
                    latest[choice] = now
                yield events

    def count(self, record: Record) -> None:
        """A request that has ended, even if its client left first."""
        self._requests.labels(record.route, record.status).inc()
        if record.key and record.counts:
            self._key_requests.labels(record.key.name, record.model).inc()
            for name, tokens in record.counts.items():
                kind = name.removesuffix("_tokens")
                self._key_tokens.labels(record.key.name, record.model, kind).inc(tokens)

    def _count_choice(self, event: Finished, record: Record, now: float) -> None:
        record.counts["cached_tokens"] += event.usage.cached_tokens
        record.finish_reasons.append(event.reason)
        record.timing = event.timing
        self._whole_request.labels(record.model).observe(now - record.arrived)
        self._successes.labels(record.model, _VLLM_REASONS[event.reason]).inc()
        self._prompt_sizes.labels(record.model).observe(event.prompt_length)
        self._reply_sizes.labels(record.model).observe(event.usage.completion_tokens)
        if event.timing:
            self._prefill.labels(record.model).observe(event.timing.prefill_seconds)
            self._decode.labels(record.model).observe(event.timing.decode_seconds)

    def _histogram(self, name: str, description: str) -> Histogram:
        return self._by_model(f"{name}_seconds", description, _SECONDS)

    def _token_histogram(self, name: str, description: str) -> Histogram:
        return self._by_model(name, description, _TOKENS)

    def _by_model(self, name: str, description: str, buckets: Sequence[float]) -> Histogram:
        histogram = Histogram(
            f"hotslot_{name}", description, ["model_name"], buckets=buckets, registry=self.registry
        )
        self._histograms.append(histogram)
        return histogram

    def _counter(self, name: str, description: str, *labels: str) -> Counter:
        return Counter(f"hotslot_{name}", description, labels, registry=self.registry)
