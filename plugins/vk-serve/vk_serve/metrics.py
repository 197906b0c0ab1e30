"""The figures that `/metrics` gives to Prometheus."""

from collections.abc import Iterator, Mapping

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

_GAUGES = {
    "running": "Sequences in the batch.",
    "waiting": "Sequences that wait for a place in the batch.",
    "pages": "Pages of the KV cache.",
    "free_pages": "Pages that no sequence holds.",
}
_COUNTERS = {
    "prompt_tokens": "Tokens of prompts.",
    "cached_tokens": "Tokens of prompts that were found in the KV cache.",
    "generated_tokens": "Tokens generated.",
    "preemptions": "Times that a sequence gave up its pages.",
    "steps": "Steps of the engine.",
}
_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


class Metrics:
    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        self._engines: Mapping[str, Mapping[str, int]] = {}
        self._requests = Counter(
            "vkcore_requests", "Completions and embeddings asked for.", ["status"], registry=registry
        )
        self._seconds = Histogram(
            "vkcore_request_seconds", "Time to a reply's end.", buckets=_SECONDS, registry=registry
        )
        self.first_token = Histogram(
            "vkcore_first_token_seconds", "Time to a stream's first token.", buckets=_SECONDS, registry=registry
        )
        ProcessCollector(registry=registry)
        registry.register(self)

    def count(self, status: int, seconds: float = 0.0) -> None:
        self._requests.labels(status).inc()
        if status == 200:
            self._seconds.observe(seconds)

    def page(self, engines: Mapping[str, Mapping[str, int]]) -> bytes:
        self._engines = engines
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        for kind, meanings in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
            for name, meaning in meanings.items():
                family = kind(f"vkcore_{name}", meaning, labels=["replica"])
                for replica, stats in self._engines.items():
                    family.add_metric([replica], stats[name])
                yield family
