"""What the server tells Prometheus."""

from collections.abc import Iterable, Mapping

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest

from outrider.results import Result
from outrider.server.client import EngineLoad, ModelInfo

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100, 250, 500)
_TOKEN_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.02, 0.04, 0.08, 0.16, 0.32, 0.64, 1.28)
_STATS = {
    "prompt_tokens": "Prompt tokens of finished sequences.",
    "cached_tokens": "Prompt tokens that came from the prefix cache.",
    "drafted_tokens": "Draft tokens that were verified.",
    "accepted_tokens": "Draft tokens that were accepted.",
    "preemptions": "Times that a sequence gave up its blocks to an older one.",
}
_LOADS = {
    "running_sequences": "Sequences that have a slot.",
    "waiting_sequences": "Sequences in the queue.",
    "slots": "Sequences that can run at once.",
    "kv_blocks_used": "KV blocks that running sequences hold.",
    "kv_blocks": "KV blocks that running sequences may hold.",
    "cache_bytes_used": "What the prefix cache holds.",
    "cache_bytes": "What the prefix cache may hold.",
}


class Metrics:
    """The server's counters, gauges and histograms."""

    def __init__(self, engine_label: str) -> None:
        """`engine_label` says what tells engines apart: `replica` or `model`."""
        registry = self._registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def histogram(name: str, description: str, buckets: tuple[float, ...]) -> Histogram:
            return Histogram(f"outrider_{name}_seconds", description, buckets=buckets, registry=registry)

        about = "Requests to a model, and all that are refused; 499 is a hang-up."
        self._requests = Counter("outrider_requests", about, ["route", "status"], registry=registry)
        self._cancelled = Counter("outrider_cancelled_tokens", "Output of unfinished sequences.", registry=registry)
        self._cancelled_by_replica: dict[int | str, int] = {}
        self._generated = Counter("outrider_generated_tokens", "Output of finished sequences.", registry=registry)
        self._stats = {name: Counter(f"outrider_{name}", text, registry=registry) for name, text in _STATS.items()}
        self._loads = {
            name: Gauge(f"outrider_{name}", text, [engine_label], registry=registry) for name, text in _LOADS.items()
        }
        self._replicas = Gauge("outrider_replicas_up", "Engines that take requests.", registry=registry)
        about = "The most that a loaded model takes of the host's memory."
        self._memory = Gauge("outrider_model_memory_bytes", about, ["model"], registry=registry)
        self._duration = histogram("request_duration", "From a request's arrival to a sequence's end.", _SECONDS)
        self._queue = histogram("queue", "From a request's arrival to a sequence's first step.", _SECONDS)
        self._first_token = histogram("time_to_first_token", "From a request's arrival to its first token.", _SECONDS)
        self._per_token = histogram("time_per_output_token", "A sequence's mean, after its first.", _TOKEN_SECONDS)

    def count_request(self, route: str, status: int) -> None:
        self._requests.labels(route, status).inc()

    def count_prompt_tokens(self, count: int) -> None:
        self._stats["prompt_tokens"].inc(count)

    def count_result(self, result: Result, seconds: float) -> None:
        stats, num_tokens = result.stats, len(result.token_ids)
        for name, counter in self._stats.items():
            counter.inc(getattr(stats, name))
        self._generated.inc(num_tokens)
        self._duration.observe(seconds)
        self._first_token.observe(max(0, seconds - stats.decode_seconds))
        self._queue.observe(max(0, seconds - stats.decode_seconds - stats.prefill_seconds))
        if num_tokens > 1:
            self._per_token.observe(stats.decode_seconds / (num_tokens - 1))

    def render(self, loads: Mapping[int | str, EngineLoad], models: Iterable[ModelInfo]) -> bytes:
        self._replicas.set(sum(bool(load.slots) for load in loads.values()))
        self._memory.clear()
        for model in models:
            self._memory.labels(model.name).inc(model.memory_bytes)
        for replica, load in loads.items():
            counted = self._cancelled_by_replica.get(replica, 0)
            has_restarted = load.cancelled_tokens < counted
            self._cancelled.inc(load.cancelled_tokens - (0 if has_restarted else counted))
            self._cancelled_by_replica[replica] = load.cancelled_tokens
        for name, gauge in self._loads.items():
            gauge.clear()
            for replica, load in loads.items():
                gauge.labels(replica).set(getattr(load, name))
        return generate_latest(self._registry)
