"""Prometheus metrics that are read from the models at each scrape."""

from collections.abc import Iterator

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from app.log_stream import dropped_log_lines
from app.state import ServerState
from pool.service import Stats

Kind = type[GaugeMetricFamily] | type[CounterMetricFamily]
Sample = tuple[Kind, str, str, float, dict[str, str]]


class ModelMetrics(Collector):
    def __init__(self, state: ServerState) -> None:
        self._state = state

    def collect(self) -> Iterator[Metric]:
        families: dict[str, GaugeMetricFamily | CounterMetricFamily] = {}
        for kind, name, description, value, labels in self._samples():
            if name not in families:
                families[name] = kind(f"hotslot_{name}", description, labels=list(labels))
            families[name].add_metric(list(labels.values()), value)
        yield from families.values()

    def _samples(self) -> Iterator[Sample]:
        catalog = self._state.catalog
        yield GaugeMetricFamily, "models_retiring", "Not yet freed.", catalog.retiring, {}
        yield CounterMetricFamily, "log_lines_dropped", "Not written.", dropped_log_lines(), {}
        for outcome, count in self._state.reloads.items():
            yield CounterMetricFamily, "config_reloads", "By outcome.", count, {"outcome": outcome}
        for name, model in list(catalog.models.items()):
            yield from _of_model({"model_name": name}, model.stats())


def _of_model(labels: dict[str, str], stats: Stats) -> Iterator[Sample]:
    engine, gauge, counter = stats.engine, GaugeMetricFamily, CounterMetricFamily
    waiting, accepted = engine.waiting + stats.waiting_for_slot, engine.accepted_draft_tokens
    restored, refused = engine.prompt_cache_restored_tokens, engine.prompt_cache_failed_writes
    for kind, name, description, value in (
        (gauge, "num_requests_running", "Requests in the batch.", engine.running),
        (gauge, "num_requests_waiting", "Requests waiting for a slot or the batch.", waiting),
        (gauge, "kv_cache_usage_perc", "From 0 to 1.", engine.pages_used / (engine.pages or 1)),
        (gauge, "graph_bytes", "Memory that captured graphs own.", engine.graph_bytes),
        (counter, "graph_captures", "Graphs captured.", engine.graph_captures),
        (counter, "graph_evictions", "Graphs that made way.", engine.graph_evictions),
        (counter, "prompt_tokens", "Prompt tokens, cached or not.", engine.prompt_tokens),
        (counter, "generation_tokens", "Tokens generated.", engine.generation_tokens),
        (counter, "prefix_cache_queries", "Tokens looked up.", engine.prefix_cache_queries),
        (counter, "prefix_cache_hits", "Tokens found.", engine.prefix_cache_hits),
        (counter, "num_preemptions", "Requests set aside for lack of cache.", engine.preemptions),
        (counter, "spec_decode_num_draft_tokens", "Tokens guessed.", engine.draft_tokens),
        (counter, "spec_decode_num_accepted_tokens", "Guessed right.", accepted),
        (counter, "encoded_images", "Images that the tower has read.", engine.encoded_images),
        (counter, "slots_built", "Execution contexts built.", stats.slots_built),
        (counter, "prompt_cache_restored_tokens", "Tokens restored from disk.", restored),
        (counter, "prompt_cache_read_bytes", "Bytes restored.", engine.prompt_cache_read_bytes),
        (counter, "prompt_cache_written_bytes", "Bytes saved.", engine.prompt_cache_written_bytes),
        (counter, "prompt_cache_evictions", "Files that made way.", engine.prompt_cache_evictions),
        (counter, "prompt_cache_failed_reads", "Bad files.", engine.prompt_cache_failed_reads),
        (counter, "prompt_cache_failed_writes", "Saves that the disk refused.", refused),
    ):
        yield kind, name, description, value, labels
    for state, count in {"free": stats.slots_free, "busy": stats.slots_busy}.items():
        yield gauge, "slots", "Slots of the graph queue.", count, labels | {"state": state}
    for group, size in engine.cache_bytes.items():
        held = "Cache that running requests hold, by state group."
        yield gauge, "cache_bytes", held, size, labels | {"group": group}
    if stats.replicas is not None:
        yield gauge, "replicas", "Copies that serve now.", stats.replicas, labels
        yield gauge, "min_replicas", "Copies that should.", stats.min_replicas, labels
    for phase, paths in engine.steps.items():
        for path, count in paths.items():
            yield counter, "steps", "Engine steps.", count, labels | {"phase": phase, "path": path}
