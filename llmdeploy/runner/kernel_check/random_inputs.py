"""Seeded arguments for a call. Any process makes the same ones, for a kernel or for the reference.

Tokens and rows of weights are drawn from a few distinct ones. The reference then computes only
those tokens, and still every row of a large step is compared.
"""

from __future__ import annotations

import math
import zlib
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any

import jax
import numpy as np

from llmdeploy.runner.kernel_check.calls import Call, is_matrix
from llmdeploy.runner.kernel_check.sequences import Sequences
from pallas_kernels.lanes import TILE_ROWS, lanes
from pallas_kernels.layout import pack_rows, packed_shape
from pallas_kernels.matrix import Matrix
from pallas_kernels.operands import KVCache
from pallas_kernels.random_blocks import random_blocks
from pallas_kernels.routing import Routing

_DISTINCT_TOKENS, _DISTINCT_TILES, _DISTINCT_PAGES = 37, 8, 24
_PER_TOKEN = ("x", "qkv", "residual", "rows", "routes", "routing", "log_decay", "beta")
_TABLES = ("live", "at", "runs")


class RandomInputs:
    def __init__(self, call: Call, *, timed: bool = False, for_reference: bool = False) -> None:
        self._call, self._specs = call, call.arguments
        self._timed, self._for_reference = timed, for_reference
        self.sequences: Sequences | None = None
        self._distinct = call.tokens if timed else min(call.tokens, _DISTINCT_TOKENS)
        if "at" in self._specs or "runs" in self._specs:
            self.sequences = Sequences.timed(call) if timed else Sequences.checked(call)
            self._distinct = sum(self.sequences.counts)

    def sources(self, step: int) -> np.ndarray:
        """For each token that is not padding, its row in the reference's result."""
        if self.sequences or self._timed or self._for_reference:
            return np.arange(self._distinct)
        live = self._call.tokens if step == 0 else max(1, self._call.tokens * 5 // 8)
        return np.random.default_rng(step).permutation(self._call.tokens)[:live] % self._distinct

    @cached_property
    def constant(self) -> dict[str, Any]:
        """Weights, settings, and the state before the first step."""
        names = self._specs.keys() - {*_PER_TOKEN, *_TABLES}
        return {name: self._constant(self._specs[name], _generator(name)) for name in names}

    def of_step(self, step: int) -> dict[str, Any]:
        """The other arguments."""
        specs, sources = self._specs, self.sources(step)
        rows = len(sources) if self._for_reference else self._call.tokens

        def spread(distinct: np.ndarray, dtype: Any) -> Any:
            """Padding is NaN, which must not reach a live token."""
            padding = np.nan if distinct.dtype.kind == "f" and not self._timed else 0
            array = np.full((rows, *distinct.shape[1:]), padding, dtype)
            array[: len(sources)] = distinct[sources]
            return array

        arguments: dict[str, Any] = {}
        for name, spec in specs.items():
            if name == "routing":
                scores, routing = self._routing(spec, _generator(name, step))
                arguments[name] = replace(routing, scores=spread(scores, spec.scores.dtype))
            elif name in _PER_TOKEN and spec is not None:
                values = self._per_token(name, spec, _generator(name, step))
                arguments[name] = spread(values, spec.dtype)
            elif name in _PER_TOKEN:
                arguments[name] = None
        if "live" in specs:
            arguments["live"] = np.full(specs["live"].shape, len(sources), np.int32)
        if self.sequences and "at" in specs:
            arguments["at"] = self.sequences.positions(specs["at"], specs["heads"], step, rows)
        elif self.sequences:
            owners = rows if self._for_reference else specs["runs"].owner.shape[0]
            arguments["runs"] = self.sequences.runs(specs["runs"], step, owners)
        return arguments

    @property
    def _deviation(self) -> float:
        """Of queries and keys. Scores then spread by 1.5, so that no single key takes all."""
        heads = self._specs.get("heads")
        if heads and "cache" in self._specs:
            return math.sqrt(1.5 / (heads.scale * math.sqrt(heads.head_dim)))
        return heads.head_dim**-0.5 if heads and "states" in self._specs else 1.0

    def _per_token(self, name: str, spec: Any, rng: np.random.Generator) -> np.ndarray:
        shape = (self._distinct, *spec.shape[1:])
        if name == "rows":
            return rng.integers(0, self._call.matrices[0].rows, shape)
        if name == "routes":
            return rng.random((shape[0], self._call.matrices[0].shape[0])).argsort()[:, : shape[1]]
        if name in ("beta", "log_decay"):
            return rng.random(shape) * (1 if name == "beta" else -0.5)
        # A large residual would hide an error in what is added to it.
        deviation = 0.1 if name == "residual" else self._deviation
        return rng.standard_normal(shape, np.float32) * deviation

    def _routing(self, like: Routing, rng: np.random.Generator) -> tuple[np.ndarray, Routing]:
        """Works back from well-spaced merits. At a near tie, rounding would choose the expert."""
        router, experts = like.router, like.scores.shape[1]
        merits = 0.3 + 0.4 * (np.arange(experts) + rng.uniform(0, 0.5, experts)) / experts
        rows: list[np.ndarray] = []
        while len(rows) < self._distinct:
            row = rng.permutation(merits)
            of_groups = np.sort(row.reshape(router.num_groups, -1))[:, -2:].sum(1)
            if np.diff(np.sort(of_groups)).min(initial=1) > 1e-5:
                rows.append(row)
        bias = np.zeros(experts) if like.bias is None else rng.uniform(-0.2, 0.2, experts)
        odds = np.array(rows) - bias
        scores = np.log(odds / (1 - odds) if router.sigmoid else odds)
        arrays: dict[str, Any] = {}
        if like.bias is not None:
            arrays["bias"] = (bias if router.sigmoid else bias / odds[0].sum()).astype(np.float32)
        if like.first_expert is not None:  # the last device's share
            held = self._call.matrices[0].shape[0]
            arrays["first_expert"] = np.array([experts - held], np.int32)
        return scores, replace(like, **arrays)

    def _constant(self, specs: Any, rng: np.random.Generator) -> Any:
        def make(path: Any, spec: Any) -> Any:
            if is_matrix(spec):
                return self._matrix(spec, rng)
            if isinstance(spec, KVCache):
                return self._cache(spec, rng)
            if not isinstance(spec, jax.ShapeDtypeStruct):
                return spec
            if spec.dtype != np.float32:
                raise NotImplementedError(f"{self._call.operation} needs inputs of its own")
            if jax.tree_util.keystr(path).endswith((".weight", ".scale")):
                return (rng.uniform(0.5, 1.5, spec.shape) * self._deviation).astype(np.float32)
            return rng.standard_normal(spec.shape, np.float32) * np.float32(0.5)

        return jax.tree.map_with_path(
            make, specs, is_leaf=lambda x: isinstance(x, Matrix | KVCache)
        )

    def _matrix(self, like: Matrix, rng: np.random.Generator) -> Matrix:
        layout: Any = lanes(like.format) if self._for_reference else like.layout
        stack, tiles = like.shape[:-2], -(-like.rows // TILE_ROWS)
        chosen = rng.permutation(max(math.prod(stack) * tiles, _DISTINCT_TILES)) % _DISTINCT_TILES
        words: Any = _distinct_tiles(layout, like.columns)[chosen[: math.prod(stack) * tiles]]
        shape = packed_shape(layout, like.shape)
        words = words.reshape(*stack, -1, *shape[-2:])[..., : shape[-3], :, :]
        return Matrix(words, layout, like.shape, like.pinned and not self._for_reference)

    def _cache(self, like: KVCache, rng: np.random.Generator) -> KVCache:
        def pages(spec: Any, deviation: float) -> Any:
            shape = (min(spec.shape[0], _DISTINCT_PAGES), *spec.shape[1:])
            if spec.dtype == np.int8:
                distinct: Any = rng.integers(-128, 128, shape)
            else:
                distinct = rng.standard_normal(shape, np.float32) * deviation
            return distinct.astype(spec.dtype)[np.arange(spec.shape[0]) % len(distinct)]

        data = pages(like.data, self._deviation)
        if like.scales is None:
            return KVCache(like.kind, data)
        largest_code = 1 << like.kind.bits - 1
        return KVCache(like.kind, data, pages(like.scales, 1.5 * self._deviation / largest_code))


def _generator(name: str, step: int = 0) -> np.random.Generator:
    return np.random.default_rng([zlib.crc32(name.encode()), step])


@lru_cache(8)
def _distinct_tiles(layout: Any, columns: int) -> np.ndarray:
    """The same weights in any layout, 32 rows for each index of the first axis."""
    fmt, rows = layout.format, _DISTINCT_TILES * TILE_ROWS
    raw = random_blocks(fmt, rows * columns // fmt.block, columns**-0.5, np.random.default_rng(0))
    words = np.empty(packed_shape(layout, (rows, columns)), np.int32)
    pack_rows(layout, raw.reshape(rows, -1), words)
    return words.reshape(_DISTINCT_TILES, -1, *words.shape[1:])
