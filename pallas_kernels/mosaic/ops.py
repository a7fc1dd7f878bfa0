"""The GPU kernels as JAX operations, with the meanings that `pallas_kernels.reference` gives."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from pallas_kernels import reference_delta
from pallas_kernels.fragments import STEP
from pallas_kernels.gate import Gate
from pallas_kernels.heads import DeltaHeads, Heads
from pallas_kernels.matrix import Matrix
from pallas_kernels.mosaic import attention, embedding, matvec
from pallas_kernels.mosaic.delta_rule import delta_rule
from pallas_kernels.mosaic.matmul import matmul
from pallas_kernels.mosaic.rope import rotate_and_cache
from pallas_kernels.mosaic.threads import Threads
from pallas_kernels.operands import Cache, HeadNorms, Linear, Norm, Positions, Runs
from pallas_kernels.tiles import BATCHES, MATVEC_TOKENS, Tile, key_for, look_up, shared_memory

_UNEVEN_ROUTING = 4  # a popular expert gets so many times its share of the tokens


@dataclass(frozen=True)
class MosaicOps:
    architecture: str
    processors: int
    tuned: tuple[tuple[str, Tile], ...] = ()
    threads: Threads = Threads()

    # Sampling's conditionals join the kernels in one CUDA graph, however few those are.
    compiler_options: ClassVar[dict[str, Any]] = {
        "xla_gpu_enable_command_buffer": "FUSION,CUSTOM_CALL,CONDITIONAL,WHILE",
        "xla_gpu_graph_min_graph_size": 1,
        "xla_gpu_enable_dynamic_slice_fusion": False,  # such a fusion would cut the graph in two
        "xla_gpu_enable_cub_radix_sort": False,  # that cannot be compiled without the card
        "xla_disable_hlo_passes": "rematerialization",  # it takes a full card for a problem
    }
    allocate = staticmethod(jnp.zeros_like)
    convolve = staticmethod(reference_delta.convolve)
    take_rows = staticmethod(embedding.take_rows)

    @classmethod
    def for_card(cls, architecture: str, processors: int, tuned: Mapping[str, Tile]) -> MosaicOps:
        return cls(architecture, processors, tuple(tuned.items()))

    def project_key(self, tokens: int, linears: Sequence[Linear], used: int) -> str:
        """Of several types, the one that needs the most registers decides."""

        def appetite(matrix: Matrix) -> tuple[int, float]:
            fmt = matrix.format
            widest = look_up(key_for(self.architecture, fmt.name, BATCHES[-1]), {})
            return -widest.tokens, fmt.nbytes / fmt.block

        matrix = max((linear.matrix for linear in linears), key=appetite)
        key = partial(key_for, self.architecture, matrix.format.name)
        own = 1 if used else tokens
        if tokens <= MATVEC_TOKENS:
            needed = matvec.shared_bytes(self._tile(key(own)), own, matrix.columns)
            if needed <= shared_memory(self.architecture):
                return key(own)
        each = tokens * used / matrix.shape[0] if used else tokens
        # Each tile of tokens reads its weights again, so over the link an expert should fill one.
        spare = _UNEVEN_ROUTING if used and matrix.pinned else 1
        return key(max(2 * MATVEC_TOKENS, min(tokens, each * spare)))

    def _tile(self, key: str) -> Tile:
        return look_up(key, dict(self.tuned))

    def attention_key(self, heads: Heads, tokens: int) -> str:
        return key_for(self.architecture, f"attention-{heads.size}", tokens)

    def project(
        self,
        x: jax.Array,
        linears: Sequence[Linear],
        live: jax.Array,
        *,
        norm: Norm | None = None,
        gate: Gate | None = None,
        residual: jax.Array | None = None,
        routes: jax.Array | None = None,
    ) -> jax.Array:
        if missing := -x.shape[-1] % STEP:  # the weights are padded with zeros too
            x = jnp.pad(norm(x) if norm else x, [(0, 0)] * (x.ndim - 1) + [(0, missing)])
            norm = None
        key = self.project_key(len(x), linears, 0 if routes is None else routes.shape[1])
        tile = self._tile(key)
        operands = (x, linears, live, norm, gate, residual, routes)
        if int(key.rpartition("/")[2]) <= MATVEC_TOKENS:
            return matvec.matvec(self.threads, tile, *operands)
        return matmul(self.threads, tile, self.architecture, self.processors, *operands)

    def attend(
        self,
        qkv: jax.Array,
        cache: Cache,
        heads: Heads,
        at: Positions,
        sinks: jax.Array | None,
        norms: HeadNorms | None,
    ) -> tuple[jax.Array, Cache]:
        tile = self._tile(self.attention_key(heads, len(qkv)))
        queries, cache = rotate_and_cache(self.threads, qkv, cache, heads, at, norms)
        return attention.attention(
            self.threads, tile, self.processors, queries, cache, heads, at, sinks
        ), cache

    def delta_rule(
        self,
        qkv: jax.Array,
        log_decay: jax.Array,
        beta: jax.Array,
        states: jax.Array,
        heads: DeltaHeads,
        runs: Runs,
    ) -> tuple[jax.Array, jax.Array]:
        return delta_rule(self.threads, qkv, log_decay, beta, states, heads, runs)

    def tile_tokens(self, heads: Heads, tokens: int, sequences: int) -> int:
        return attention.tile_tokens(heads, self._tile(self.attention_key(heads, tokens)), tokens)
