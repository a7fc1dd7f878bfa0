"""Seeded arguments for a call. Every process makes the same ones, for a kernel or the reference.

A step's tokens are repeats of a few distinct ones, as are the rows of its weights. The reference
computes only the distinct tokens, and still every row of a large step is compared.
"""

import math
import zlib
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any

import jax
import numpy as np

from llmdeploy.runner.kernel_check.op_call import OpCall, is_matrix
from llmdeploy.runner.kernel_check.synthetic_batch import SyntheticBatch
from pallas_kernels.arithmetic import ceil_div
from pallas_kernels.lanes import TILE_ROWS, lanes
from pallas_kernels.layout import pack_rows, packed_shape
from pallas_kernels.matrix import Matrix
from pallas_kernels.operands import KVCache
from pallas_kernels.random_blocks import random_blocks
from pallas_kernels.routing import Routing

_DISTINCT_TOKENS = 37
_DISTINCT_ROW_TILES = 8  # of weights, each of TILE_ROWS rows
_DISTINCT_PAGES = 24
_ATTENTION_SCORE_STD = 1.5  # small enough that no single key takes all the attention
_RESIDUAL_STD = 0.1  # a large residual would hide an error in what is added to it
_MIN_GROUP_SCORE_GAP = 1e-5  # between two groups of experts

# The operations' parameters that change from step to step, by name.
_PER_TOKEN_ARGUMENTS = (
    "x",
    "qkv",
    "residual",
    "rows",
    "routes",
    "routing",
    "log_decay",
    "beta",
    "head_weights",
    "dt",
    "z",
)
_BATCH_ARGUMENTS = ("live", "metadata", "sequences")


class RandomInputs:
    """By default, these are the inputs of a kernel that is checked.

    Those `for_reference` hold each distinct token once, and no padding. Those `for_timing` repeat
    no token.
    """

    def __init__(
        self, call: OpCall, *, for_timing: bool = False, for_reference: bool = False
    ) -> None:
        self._call = call
        self._specs = call.arguments
        self._for_timing = for_timing
        self._for_reference = for_reference
        self._batch: SyntheticBatch | None = None
        if "metadata" in self._specs or "sequences" in self._specs:
            make_batch = SyntheticBatch.for_timing if for_timing else SyntheticBatch.for_check
            self._batch = make_batch(call)
            self._num_distinct = self._batch.num_tokens
        elif for_timing:
            self._num_distinct = call.num_tokens
        else:
            self._num_distinct = min(call.num_tokens, _DISTINCT_TOKENS)

    def reference_rows(self, step: int) -> np.ndarray:
        """Returns, for each token that is not padding, its row in the reference's result."""
        if self._batch or self._for_timing or self._for_reference:
            return np.arange(self._num_distinct)
        num_tokens = self._call.num_tokens
        # The first step is full, and later ones are partly padding.
        num_live = num_tokens if step == 0 else max(1, num_tokens * 5 // 8)
        return np.random.default_rng(step).permutation(num_tokens)[:num_live] % self._num_distinct

    @cached_property
    def initial_arguments(self) -> dict[str, Any]:
        """The weights, the static arguments, and the state before the first step."""
        names = self._specs.keys() - {*_PER_TOKEN_ARGUMENTS, *_BATCH_ARGUMENTS}
        values = {name: self._initial_value(self._specs[name], _seeded_rng(name)) for name in names}
        if "a" in values:  # a state must decay
            values["a"] = -np.abs(values["a"])
        return values

    def step_arguments(self, step: int) -> dict[str, Any]:
        """Returns the other arguments, which are new in each step."""
        specs = self._specs
        reference_rows = self.reference_rows(step)
        num_live = len(reference_rows)
        num_rows = num_live if self._for_reference else self._call.num_tokens

        def repeat_and_pad(distinct: np.ndarray, dtype: Any) -> Any:
            """A check pads with NaN, which must not reach a live token."""
            padding = np.nan if distinct.dtype.kind == "f" and not self._for_timing else 0
            array = np.full((num_rows, *distinct.shape[1:]), padding, dtype)
            array[:num_live] = distinct[reference_rows]
            return array

        arguments: dict[str, Any] = {}
        for name, spec in specs.items():
            if name not in _PER_TOKEN_ARGUMENTS:
                continue
            rng = _seeded_rng(name, step)
            if spec is None:
                arguments[name] = None
            elif name == "routing":
                scores, routing = self._routing(spec, rng)
                arguments[name] = replace(routing, scores=repeat_and_pad(scores, spec.scores.dtype))
            else:
                arguments[name] = repeat_and_pad(self._token_values(name, spec, rng), spec.dtype)
        if "live" in specs:
            arguments["live"] = np.full(specs["live"].shape, num_live, np.int32)
        if self._batch and "metadata" in specs:
            arguments["metadata"] = self._batch.attention_metadata(
                specs["metadata"], specs["heads"], step=step, num_rows=num_rows
            )
        elif self._batch:
            table_rows = (
                num_live if self._for_reference else specs["sequences"].token_sequences.shape[0]
            )
            arguments["sequences"] = self._batch.sequence_table(
                specs["sequences"], step=step, num_rows=table_rows
            )
        return arguments

    @property
    def _activation_std(self) -> float:
        """The standard deviation of the activations, which attention takes as queries and keys."""
        heads = self._specs.get("heads")
        if heads and "cache" in self._specs:
            return math.sqrt(_ATTENTION_SCORE_STD / (heads.scale * math.sqrt(heads.head_dim)))
        if heads and "states" in self._specs:
            return heads.head_dim**-0.5  # the delta rule takes keys of unit length
        return 1.0

    def _token_values(self, name: str, spec: Any, rng: np.random.Generator) -> np.ndarray:
        """Returns the rows of one per-token argument for the distinct tokens."""
        shape = (self._num_distinct, *spec.shape[1:])
        if name == "rows":
            return rng.integers(0, self._call.matrices[0].rows, shape)
        if name == "routes":
            num_experts = self._call.matrices[0].shape[0]
            shuffled_experts = rng.random((self._num_distinct, num_experts)).argsort()
            return shuffled_experts[:, : shape[1]]
        if name in ("beta", "dt"):
            return rng.random(shape)
        if name == "log_decay":
            return rng.random(shape) * -0.5
        std = _RESIDUAL_STD if name == "residual" else self._activation_std
        return rng.standard_normal(shape, np.float32) * std

    def _routing(self, spec: Routing, rng: np.random.Generator) -> tuple[np.ndarray, Routing]:
        """Returns the router's logits for the distinct tokens, and `spec` with its other arrays.

        At a near tie, rounding would choose the expert. So this starts from well-spaced values
        for top-k to compare, and works back through the bias and the activation.
        """
        router = spec.router
        num_experts = spec.scores.shape[1]
        jittered_ranks = np.arange(num_experts) + rng.uniform(0, 0.5, num_experts)
        spaced_scores = 0.3 + 0.4 * jittered_ranks / num_experts
        rows: list[np.ndarray] = []
        while len(rows) < self._num_distinct:
            row = rng.permutation(spaced_scores)
            # A group of experts competes with the sum of its best two.
            group_scores = np.sort(row.reshape(router.num_groups, -1))[:, -2:].sum(1)
            if np.diff(np.sort(group_scores)).min(initial=1) > _MIN_GROUP_SCORE_GAP:
                rows.append(row)
        bias = np.zeros(num_experts) if spec.bias is None else rng.uniform(-0.2, 0.2, num_experts)
        probabilities = np.array(rows) - bias
        if router.sigmoid:
            logits = np.log(probabilities / (1 - probabilities))
        else:
            logits = np.log(probabilities)
            bias = bias / probabilities[0].sum()  # softmax divides every row by this same sum

        arrays: dict[str, Any] = {}
        if spec.bias is not None:
            arrays["bias"] = bias.astype(np.float32)
        if spec.first_expert is not None:  # in expert parallel, this plays the last GPU
            num_local_experts = self._call.matrices[0].shape[0]
            arrays["first_expert"] = np.array([num_experts - num_local_experts], np.int32)
        return logits, replace(spec, **arrays)

    def _initial_value(self, specs: Any, rng: np.random.Generator) -> Any:
        def fill(path: Any, spec: Any) -> Any:
            if is_matrix(spec):
                return self._matrix(spec, rng)
            if isinstance(spec, KVCache):
                return self._kv_cache(spec, rng)
            if not isinstance(spec, jax.ShapeDtypeStruct):
                return spec
            if spec.dtype != np.float32:
                raise NotImplementedError(f"{self._call.operation} needs inputs of its own")
            is_multiplier = jax.tree_util.keystr(path).endswith((".weight", ".scale"))
            if is_multiplier:
                return (rng.uniform(0.5, 1.5, spec.shape) * self._activation_std).astype(np.float32)
            return rng.standard_normal(spec.shape, np.float32) * np.float32(0.5)

        return jax.tree.map_with_path(
            fill, specs, is_leaf=lambda node: isinstance(node, Matrix | KVCache)
        )

    def _matrix(self, spec: Matrix, rng: np.random.Generator) -> Matrix:
        layout: Any = lanes(spec.format) if self._for_reference else spec.layout
        expert_axes = spec.shape[:-2]
        num_tiles = math.prod(expert_axes) * ceil_div(spec.rows, TILE_ROWS)
        shuffled = rng.permutation(max(num_tiles, _DISTINCT_ROW_TILES))[:num_tiles]
        words: Any = _distinct_row_tiles(layout, spec.columns)[shuffled % _DISTINCT_ROW_TILES]
        # A layout with tiles of fewer rows may need only part of the last of these.
        shape = packed_shape(layout, spec.shape)
        words = words.reshape(*expert_axes, -1, *shape[-2:])[..., : shape[-3], :, :]
        return Matrix(words, layout, spec.shape, pinned=spec.pinned and not self._for_reference)

    def _kv_cache(self, spec: KVCache, rng: np.random.Generator) -> KVCache:
        def random_pages(pages: Any, std: float) -> Any:
            num_pages = pages.shape[0]
            shape = (min(num_pages, _DISTINCT_PAGES), *pages.shape[1:])
            if pages.dtype == np.int8:
                distinct: Any = rng.integers(-128, 128, shape)
            else:
                distinct = rng.standard_normal(shape, np.float32) * std
            return distinct.astype(pages.dtype)[np.arange(num_pages) % len(distinct)]

        data = random_pages(spec.data, self._activation_std)
        if spec.scales is None:
            return KVCache(spec.cache_type, data)
        largest_code = 1 << (spec.cache_type.bits - 1)
        scales = random_pages(spec.scales, 1.5 * self._activation_std / largest_code)
        return KVCache(spec.cache_type, data, scales)


def _seeded_rng(argument_name: str, step: int = 0) -> np.random.Generator:
    return np.random.default_rng([zlib.crc32(argument_name.encode()), step])


@lru_cache(8)
def _distinct_row_tiles(layout: Any, columns: int) -> np.ndarray:
    """Returns the same weights in any layout, with TILE_ROWS rows for each index of axis 0."""
    rows = _DISTINCT_ROW_TILES * TILE_ROWS
    num_blocks = rows * columns // layout.format.block
    blocks = random_blocks(layout.format, num_blocks, columns**-0.5, np.random.default_rng(0))
    words = np.empty(packed_shape(layout, (rows, columns)), np.int32)
    pack_rows(layout, blocks.reshape(rows, -1), words)
    return words.reshape(_DISTINCT_ROW_TILES, -1, *words.shape[1:])
