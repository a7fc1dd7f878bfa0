"""Prometheus metrics, and a line of the log for each request. Neither ever holds its text."""

from collections.abc import Callable, Sequence

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from llmdeploy.engine.pooling_queue import PoolingRequest
from llmdeploy.llm.api import LLM
from llmdeploy.progress import log
from llmdeploy.serve.job import Usage

_NAMESPACE = "llmdeploy"
_PREFILL_BUCKETS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300)  # seconds


class Metrics:
    def __init__(self, llm: LLM) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)

        counter = self._add_counter
        self._requests = counter("requests", "Requests to generate", labels=["path", "status"])
        self._prompt_tokens = counter("prompt_tokens", "Tokens of prompts, cached or not")
        self._cached_tokens = counter(
            "cached_tokens", "Tokens of prompts that the prefix cache held"
        )
        self._generated_tokens = counter("generated_tokens", "Tokens generated")
        self._drafted_tokens = counter("drafted_tokens", "Tokens proposed by speculation")
        self._accepted_tokens = counter("accepted_tokens", "Draft tokens that were accepted")
        self._decode_seconds = counter(
            "decode_seconds", "From each request's first token to its last"
        )
        self._prefill_seconds = Histogram(
            "prefill_seconds",
            "From a slot to the first token",
            buckets=_PREFILL_BUCKETS,
            namespace=_NAMESPACE,
            registry=self.registry,
        )

        if not llm.plan.model.pooling_head:
            self._add_scheduler_gauges(llm)

    def _add_scheduler_gauges(self, llm: LLM) -> None:
        gauge = self._add_gauge
        plan = llm.plan
        stats = llm.engine.scheduler.stats
        gauge("requests_running", "Sequences that have a slot", lambda: stats().num_running)
        gauge("requests_waiting", "Sequences in the queue", lambda: stats().num_waiting)
        gauge("pages", "Pages in the cache's pool", lambda: plan.capacity.pool_pages)
        gauge("pages_in_use", "Pages that running sequences hold", lambda: stats().num_pages_in_use)
        gauge("host_pages", "Pages in the host cache", lambda: plan.capacity.host_cache_pages)
        gauge(
            "host_pages_in_use", "Those that hold anything", lambda: stats().num_host_pages_in_use
        )
        gauge("preemptions", "Sequences preempted since the start", lambda: stats().num_preemptions)
        gauge(
            "predicted_decode_tps", "The plan's, for one stream", lambda: plan.predicted.decode_tps
        )

    def _add_counter(self, name: str, description: str, labels: Sequence[str] = ()) -> Counter:
        return Counter(name, description, labels, namespace=_NAMESPACE, registry=self.registry)

    def _add_gauge(self, name: str, description: str, read: Callable[[], float]) -> None:
        Gauge(name, description, namespace=_NAMESPACE, registry=self.registry).set_function(read)

    def record_pooling(self, path: str, status: int, request: PoolingRequest | None) -> None:
        """As `record`, for embeddings and reranking."""
        if request is None or status != 200:
            self.record(path, status, None)
            return
        self._requests.labels(path, status).inc()
        self._prompt_tokens.inc(request.num_tokens)
        log.info("%s 200: %d texts, %d tokens", path, len(request.texts), request.num_tokens)

    def record(self, path: str, status: int, usage: Usage | None) -> None:
        """Counts and logs a request that has ended. It has no usage if it was refused early."""
        self._requests.labels(path, status).inc()
        if usage is None:
            log.info("%s %d", path, status)
            return
        self._prompt_tokens.inc(usage.prompt_tokens)
        self._cached_tokens.inc(usage.cached_tokens)
        self._generated_tokens.inc(usage.generated_tokens)
        self._drafted_tokens.inc(usage.draft_tokens)
        self._accepted_tokens.inc(usage.accepted_tokens)
        self._decode_seconds.inc(usage.decode_seconds)
        if usage.prefill_seconds:
            self._prefill_seconds.observe(usage.prefill_seconds)
        log.info("%s %d: %s", path, status, _describe_usage(usage))


def _describe_usage(usage: Usage) -> str:
    new_tokens = usage.prompt_tokens - usage.cached_tokens
    text = (
        f"{usage.cached_tokens} cached + {new_tokens} new tokens at {usage.prefill_tps:,.0f}/s, "
        f"{usage.generated_tokens} generated at {usage.decode_tps:.1f}/s"
    )
    if usage.draft_tokens:
        text += f", {usage.accepted_tokens} of {usage.draft_tokens} draft tokens accepted"
    return text
