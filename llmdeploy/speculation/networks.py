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

from llmdeploy.engine.batch import Run
from llmdeploy.engine.pages import Page
from llmdeploy.engine.program import Program
from llmdeploy.engine.request import Request
from llmdeploy.engine.scheduler import rewind_of
from llmdeploy.speculation.guesses import Drafts, Guess
from pallas_kernels.heads import PAGE

_GRADES = 5


def _likeliest(logits: jax.Array) -> jax.Array:
    """Each row's token, and a grade of its probability."""
    top = logits.max(1, keepdims=True)
    token = jnp.where(logits == top, jnp.arange(logits.shape[1]), 0).max(1)
    grade = jnp.nan_to_num(_GRADES / jnp.exp(logits - top).sum(1))
    return jnp.stack([token, jnp.clip(grade, 0, _GRADES - 1).astype(jnp.int32)], 1)


class _Stepping:
    free, drafting = False, False

    def __init__(self, program: Program, vocabulary: int, pool: Executor) -> None:
        """`vocabulary` is that of the model which checks the guesses."""
        self.program, self._vocabulary, sites = program, vocabulary, program.sites
        site = sites.network.head_site
        place = jax.sharding.make_single_device_sharding(sites.devices(site)[0])
        jitted = jax.jit(_likeliest, compiler_options=sites.ops(site).compiler_options)
        self._compiled = {}
        for rows in {shape.rows for shape in program.steps if shape.drafting == self.drafting}:
            logits = jax.ShapeDtypeStruct(
                (rows, sites.network.model.vocabulary), jnp.float32, sharding=place
            )
            self._compiled[rows] = pool.submit(jitted.lower(logits).compile)
        self.jobs = list(self._compiled.values())

    def prior(self, kind: int | None) -> float:
        return 0.7 if kind is None else 0.25 + 0.17 * kind

    def draft(self, lengths: Mapping[Request, int], go_on: Callable[[Drafts], bool]) -> Drafts:
        drafts: dict[Request, list[Guess]] = {request: [] for request in lengths}
        while active := [r for r, most in lengths.items() if len(drafts[r]) < most]:
            runs = [self._next_run(r, [guess.token for guess in drafts[r]]) for r in active]
            logits = self.program.forward(self.program.shape_for(runs, self.drafting), runs)
            best = np.asarray(self._compiled[len(logits)].result()(logits)).tolist()
            for request, (token, grade) in zip(active, best, strict=False):
                drafts[request].append(Guess(min(token, self._vocabulary - 1), grade))
            if not go_on(drafts):
                break
        return drafts

    def _next_run(self, request: Request, draft: Sequence[int]) -> Run:
        raise NotImplementedError


def _run(request: Request, tokens: Sequence[int], position: int, **fields: Any) -> Run:
    return Run(tokens, position, request.slot, [page.number for page in request.pages], **fields)


class OwnLayer(_Stepping):
    drafting = True

    def backlog(self, request: Request) -> int:
        return 0

    def _next_run(self, request: Request, draft: Sequence[int]) -> Run:
        token, rejected = (draft[-1], -1) if draft else (request.tokens[-1], request.last_rejected)
        return _run(
            request,
            [token],
            request.scheduled + len(draft),
            rejected=rejected,
            shift=request.shift(request.scheduled),
        )


@dataclass
class _Progress:
    read: int  # tokens of the request
    tried: int = 0  # guesses that the last run held


class SmallModel(_Stepping):
    """It keeps its cache in pages of the same numbers, and reads a prompt only once it must."""

    def __init__(self, program: Program, vocabulary: int, pool: Executor) -> None:
        super().__init__(program, vocabulary, pool)
        self._rewind = rewind_of(program.network.model)
        self._progress: WeakKeyDictionary[Request, _Progress] = WeakKeyDictionary()
        self._read_pages: WeakSet[Page] = WeakSet()

    def _of(self, request: Request) -> _Progress:
        if request not in self._progress:
            shared = request.pages[: request.cached // PAGE if self._rewind is None else 0]
            whole = next(
                (i for i, p in enumerate(shared) if p not in self._read_pages), len(shared)
            )
            self._progress[request] = _Progress(whole * PAGE)
        return self._progress[request]

    def backlog(self, request: Request) -> int:
        return len(request.tokens) - self._of(request).read

    def _next_run(self, request: Request, draft: Sequence[int]) -> Run:
        network, progress = self.program.network, self._of(request)
        if draft:
            again = len(draft) if self._rewind == 0 else 1  # a recurrent state takes no guess in
            run = _run(
                request,
                self._known(draft[-again:]),
                progress.read + len(draft) - again,
                drafted=again,
            )
            run, progress.tried = replace(run, rejected=progress.tried), again
            return run
        largest = network.capacity.steps[-1]
        while self.backlog(request) > largest.tokens // largest.sequences:
            run = replace(
                self._read(request, min(largest.tokens, self.backlog(request) - 1)), rows=0
            )
            self.program.forward(self.program.shape_for([run]), [run])
        return self._read(request, self.backlog(request))

    def _read(self, request: Request, count: int) -> Run:
        start, tried = (progress := self._of(request)).read, progress.tried
        progress.read, progress.tried = start + count, 0
        self._read_pages.update(request.pages[start // PAGE : progress.read // PAGE])
        return _run(
            request, self._known(request.tokens[start : start + count]), start, rejected=tried
        )

    def _known(self, tokens: Sequence[int]) -> list[int]:
        return [t if 0 <= t < self.program.network.model.vocabulary else 0 for t in tokens]
