"""What a server shows at /metrics, in Prometheus form."""

import time
from collections.abc import Mapping

import numpy as np
from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    Info,
    ProcessCollector,
)

from recsys.data.batch import Batch
from recsys.data.store import Array
from recsys.model.ranker import Output

_SECONDS = [scale * 10.0**power for power in range(-4, 1) for scale in (1, 2.5, 5)]
_COUNTS = [0, 1, 2, 5, 10, 20, 50, 100, 200, 500, *(10**power for power in range(3, 7))]
_NATS = [0.25, 0.5, 1, 1.5, 2, 2.5, 3, 3.5, 4, 4.5, 5, 6, 8]
_SHARES = [0.1, 0.25, 0.5, 0.75, 0.9, 0.95, 0.99]
_SAMPLED = 8  # candidates of a batch whose counts and entropy enter the histograms
_WEIGHED_EVERY = 10.0  # seconds: some towers work longer to show their weights than to score


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(name, text, labels, "recsys", registry=registry)

        def gauge(name: str, text: str) -> Gauge:
            return Gauge(name, text, (), "recsys", registry=registry)

        def histogram(name: str, text: str, buckets: list, *labels: str) -> Histogram:
            return Histogram(name, text, labels, "recsys", registry=registry, buckets=buckets)

        self.model = Info("recsys_model", "The bundle being served", registry=registry)
        self.swaps = counter("swaps", "New bundles, by outcome", "outcome")
        self.requests = counter("requests", "Requests answered", "route", "status")
        self.latency = histogram("request_seconds", "From arrival to answer", _SECONDS, "route")
        self.in_flight = gauge("requests_in_flight", "Requests admitted and not yet answered")
        self.stages = histogram("stage_seconds", "Time in each stage", _SECONDS, "stage")
        self.candidates = counter("candidates", "Candidates scored")
        self.empty = counter("empty_searches", "Candidates for which nothing was found", "tower")
        self.found = histogram("events_found", "Events attended over", _COUNTS, "tower")
        self.entropy = histogram("attention_entropy", "In nats, a head", _NATS, "tower")
        self.coverage = histogram(
            "search_coverage", "Of full attention, what a search found", _SHARES, "tower", "of"
        )
        self.lengths = histogram("history_length", "Events before a request", _COUNTS)
        self.unknown = counter("unknown_ids", "Ids that the bundle does not know", "kind")
        self.events = counter("events", "Events posted, new or repeated", "outcome")
        self.writes = histogram("event_write_seconds", "Until on disk and counting", _SECONDS)
        self.posted = gauge("posted_events", "Logged events that the bundle does not hold")
        self.cache = counter("cache_lookups", "Users asked for", "outcome")
        self.cache_bytes = gauge("cache_bytes", "Memory held by cached users")
        self._next_weighed = 0.0

    def scored(self, batch: Batch, output: Output, seconds: Mapping[str, float]) -> None:
        for stage, spent in seconds.items():
            self.stages.labels(stage).observe(spent)
        self.candidates.inc(len(batch))
        self.lengths.observe(int(batch.host_seen[0]))
        some = slice(None, None, -(-len(batch) // _SAMPLED))
        if weighed := time.monotonic() >= self._next_weighed:
            self._next_weighed = time.monotonic() + _WEIGHED_EVERY
        for name, interest in output.interests.items():
            found, observe = interest.found.numpy(), self.found.labels(name).observe
            self.empty.labels(name).inc(int((found == 0).sum()))
            for count in found[some].tolist():
                observe(count)
            if weighed and interest.attention is not None:
                observe = self.entropy.labels(name).observe
                for entropy in _entropies(interest.attention.weights.numpy()[some]):
                    observe(entropy)


def _entropies(weights: Array) -> list[float]:
    """[rows, heads, events] -> the mean over heads, for each row that attended to anything."""
    weights = np.abs(weights)  # DIN's are not shares
    totals = weights.sum(-1, keepdims=True)
    attended = totals.all((1, 2))
    shares = weights[attended] / totals[attended]
    return (shares * -np.log(shares + 1e-30)).sum(-1).mean(1).tolist()
