"""Drafters that run a network: a smaller model, or the model's own drafting layer."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import jax
import jax.numpy as jnp
import numpy as np

from llmdeploy.engine.kv_cache_manager import Page
from llmdeploy.engine.request import Request
from llmdeploy.engine.speculation.guesses import Drafts, DraftToken
from llmdeploy.runner.batch import SequenceChunk
from llmdeploy.runner.model_runner import ModelRunner
from pallas_kernels.heads import PAGE_SIZE

_GRADES = 5


def _likeliest(logits: jax.Array) -> jax.Array:
    """Each row's token, and a grade of its probability."""
    top = logits.max(1, keepdims=True)
    token = jnp.where(logits == top, jnp.arange(logits.shape[1]), 0).max(1)
    grade = jnp.nan_to_num(_GRADES / jnp.exp(logits - top).sum(1))
    return jnp.stack([token, jnp.clip(grade, 0, _GRADES - 1).astype(jnp.int32)], 1)


class _Stepping:
    free, drafting = False, False

    def __init__(self, runner: ModelRunner, vocabulary: int, pool: Executor) -> None:
        """`vocabulary` is that of the model which checks the guesses."""
        self.runner, self._vocabulary, sites = runner, vocabulary, runner.sites
        site = sites.plan.head_site
        place = jax.sharding.make_single_device_sharding(sites.devices(site)[0])
        jitted = jax.jit(_likeliest, compiler_options=sites.ops(site).compiler_options)
        self._compiled = {}
        for rows in {shape.logit_rows for shape in runner.steps if shape.mtp == self.drafting}:
            logits = jax.ShapeDtypeStruct(
                (rows, sites.plan.model.vocab_size), jnp.float32, sharding=place
            )
            self._compiled[rows] = pool.submit(jitted.lower(logits).compile)
        self.jobs = list(self._compiled.values())

    def prior(self, kind: int | None) -> float:
        return 0.7 if kind is None else 0.25 + 0.17 * kind

    def draft(self, lengths: Mapping[Request, int], go_on: Callable[[Drafts], bool]) -> Drafts:
        drafts: dict[Request, list[DraftToken]] = {request: [] for request in lengths}
        while active := [r for r, most in lengths.items() if len(drafts[r]) < most]:
            runs = [self._next_run(r, [guess.token for guess in drafts[r]]) for r in active]
            logits = self.runner.forward(self.runner.shape_for(runs, self.drafting), runs)
            best = np.asarray(self._compiled[len(logits)].result()(logits)).tolist()
            for request, (token, grade) in zip(active, best, strict=False):
                drafts[request].append(DraftToken(min(token, self._vocabulary - 1), grade))
            if not go_on(drafts):
                break
        return drafts

    def _next_run(self, request: Request, draft: Sequence[int]) -> SequenceChunk:
        raise NotImplementedError


def _run(request: Request, tokens: Sequence[int], position: int, **fields: Any) -> SequenceChunk:
    return SequenceChunk(
        tokens=tokens,
        start_position=position,
        slot=request.slot,
        pages=[page.number for page in request.pages],
        **fields,
    )


class MtpDrafter(_Stepping):
    drafting = True

    def backlog(self, request: Request) -> int:
        return 0

    def _next_run(self, request: Request, draft: Sequence[int]) -> SequenceChunk:
        token, rejected = (draft[-1], -1) if draft else (request.tokens[-1], request.last_rejected)
        return _run(
            request,
            [token],
            request.scheduled + len(draft),
            num_rejected=rejected,
            rope_offset=request.shift(request.scheduled),
        )


@dataclass
class _Progress:
    read: int  # tokens of the request
    tried: int = 0  # guesses that the last run held


class DraftModelDrafter(_Stepping):
    """It keeps its cache in pages of the same numbers, and reads a prompt only once it must."""

    def __init__(self, runner: ModelRunner, vocabulary: int, pool: Executor) -> None:
        super().__init__(runner, vocabulary, pool)
        self._rewind = runner.plan.model.rollback_limit
        self._progress: WeakKeyDictionary[Request, _Progress] = WeakKeyDictionary()
        self._read_pages: WeakSet[Page] = WeakSet()

    def _of(self, request: Request) -> _Progress:
        if request not in self._progress:
            shared = request.pages[: request.cached // PAGE_SIZE if self._rewind is None else 0]
            whole = next(
                (i for i, p in enumerate(shared) if p not in self._read_pages), len(shared)
            )
            self._progress[request] = _Progress(whole * PAGE_SIZE)
        return self._progress[request]

    def backlog(self, request: Request) -> int:
        return len(request.tokens) - self._of(request).read

    def _next_run(self, request: Request, draft: Sequence[int]) -> SequenceChunk:
        network, progress = self.runner.plan, self._of(request)
        if draft:
            again = len(draft) if self._rewind == 0 else 1  # a recurrent state takes no guess in
            run = _run(
                request,
                self._known(draft[-again:]),
                progress.read + len(draft) - again,
                num_draft_tokens=again,
            )
            run, progress.tried = replace(run, num_rejected=progress.tried), again
            return run
        largest = network.capacity.steps[-1]
        while self.backlog(request) > largest.tokens // largest.sequences:
            run = replace(
                self._read(request, min(largest.tokens, self.backlog(request) - 1)), logit_rows=0
            )
            self.runner.forward(self.runner.shape_for([run]), [run])
        return self._read(request, self.backlog(request))

    def _read(self, request: Request, count: int) -> SequenceChunk:
        start, tried = (progress := self._of(request)).read, progress.tried
        progress.read, progress.tried = start + count, 0
        self._read_pages.update(request.pages[start // PAGE_SIZE : progress.read // PAGE_SIZE])
        return _run(
            request, self._known(request.tokens[start : start + count]), start, num_rejected=tried
        )

    def _known(self, tokens: Sequence[int]) -> list[int]:
        return [t if 0 <= t < self.runner.plan.model.vocab_size else 0 for t in tokens]
