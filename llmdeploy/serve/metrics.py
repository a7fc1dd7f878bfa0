"""Prometheus metrics, and a line of the log for each request. Neither ever holds its text."""

from __future__ import annotations

from functools import partial
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from llmdeploy.llm.api import LLM
from llmdeploy.progress import log
from llmdeploy.serve.job import Usage

_SECONDS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300)


class Metrics:
    def __init__(self, llm: LLM) -> None:
        self.registry, scheduler, plan = CollectorRegistry(), llm.engine.scheduler, llm.plan
        ProcessCollector(registry=self.registry)
        own: dict[str, Any] = {"namespace": "llmdeploy", "registry": self.registry}
        counter: Any = partial(Counter, **own)
        self._requests = counter("requests", "Requests to generate", ["path", "status"])
        self._totals = {
            "prompt": counter("prompt_tokens", "Tokens of prompts, cached or not"),
            "cached": counter("cached_tokens", "Tokens of prompts that the prefix cache held"),
            "generated": counter("generated_tokens", "Tokens drawn"),
            "drafted": counter("drafted_tokens", "Tokens proposed by speculation"),
            "accepted": counter("accepted_tokens", "Proposed tokens that stood"),
            "decode_seconds": counter(
                "decode_seconds", "From each request's first token to its last"
            ),
        }
        self._prefill = Histogram(
            "prefill_seconds", "From a slot to the first token", buckets=_SECONDS, **own
        )
        pages = plan.capacity.pool_pages
        for name, meaning, read in (
            ("requests_running", "Sequences that have a slot", lambda: len(scheduler.running)),
            ("requests_waiting", "Sequences in the queue", lambda: len(scheduler.waiting)),
            ("pages", "Pages in the cache's pool", lambda: pages),
            (
                "pages_in_use",
                "Pages that running sequences hold",
                lambda: pages - scheduler.pages.available,
            ),
            (
                "predicted_decode_tps",
                "The plan's, for one stream",
                lambda: plan.predicted.decode_tps,
            ),
        ):
            Gauge(name, meaning, **own).set_function(read)

    def record(self, path: str, status: int, usage: Usage | None) -> None:
        self._requests.labels(path, status).inc()
        if usage is None:
            return log.info("%s %d", path, status)
        for name, total in self._totals.items():
            total.inc(getattr(usage, name))
        if usage.prefill_seconds:
            self._prefill.observe(usage.prefill_seconds)
        new = f"{usage.prompt - usage.cached} new tokens at {usage.prefill_tps:,.0f}/s"
        prompt = f"{usage.cached} cached + {new}"
        drafts = f", {usage.accepted} of {usage.drafted} drafted stood" * bool(usage.drafted)
        log.info(
            "%s %d: %s, %d generated at %.1f/s%s",
            path,
            status,
            prompt,
            usage.generated,
            usage.decode_tps,
            drafts,
        )
