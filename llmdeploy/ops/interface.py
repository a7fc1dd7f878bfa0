"""The operations that a model's layers are written in, and their plain-XLA version.

`Ops` inherits the matmuls from `pallas_kernels/composed.py`: `project`, `feed_forward`, `fused_moe`
and `project_heads`. `pallas_kernels/operands.py` describes the operands and a step's padding.
"""

from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import jax
import jax.numpy as jnp

from pallas_kernels import (
    reference,
    reference_attention,
    reference_conv,
    reference_delta,
    reference_mamba,
    reference_sparse,
)
from pallas_kernels.arithmetic import ceil_div
from pallas_kernels.composed import ComposedOps
from pallas_kernels.conv_form import ConvForm
from pallas_kernels.heads import DeltaHeads, Heads, MambaHeads
from pallas_kernels.matrix import Matrix
from pallas_kernels.operands import AttentionMetadata, HeadNorms, KVCache, SequenceTable
from pallas_kernels.reference_sizes import TILE_TOKENS


class Ops(ComposedOps, Protocol):
    """A family of kernels. `XlaOps` is the reference that defines what each operation computes."""

    # The options that XLA needs to compile a step that uses these kernels.
    compiler_options: ClassVar[dict[str, Any]]

    def allocate(self, spec: jax.ShapeDtypeStruct) -> jax.Array:
        """Returns an array for a KV cache or a recurrent state, ready for the first step.

        Only these kernels can rely on what it holds. It need not be zeros.
        """

    def take_rows(self, matrix: Matrix, rows: jax.Array) -> jax.Array:
        """The embedding look-up: dequantizes the rows int32 [n], to float32 [n, columns]."""

    def attend(
        self,
        qkv: jax.Array,
        cache: KVCache,
        heads: Heads,
        metadata: AttentionMetadata,
        sinks: jax.Array | None,
        norms: HeadNorms | None,
    ) -> tuple[jax.Array, KVCache]:
        """Applies the head norms and RoPE, writes keys and values to the cache, and attends.

        A key or value too large for the cache makes the output NaN for the tokens that see it.

        Args:
            qkv: float32 [tokens, (num_heads + 2 * num_kv_heads) * head_dim]: each token's queries,
                keys and values. Latent attention leaves out the values.
            cache: This layer's KV cache.
            heads: The sizes of the heads, and the kind of attention.
            metadata: Where each token lies in its sequence and in the cache.
            sinks: float32 [num_heads]: for each head, a further logit in the softmax that has no
                value.
            norms: The RMS norms of the query heads and of the key heads, applied before RoPE.

        Returns:
            float32 [tokens, num_heads * v_head_dim], and the updated cache.
        """

    def select_keys(
        self,
        qkv: jax.Array,
        cache: KVCache,
        heads: Heads,
        metadata: AttentionMetadata,
        head_weights: jax.Array,
        top_k: int,
    ) -> tuple[jax.Array, KVCache]:
        """Sparse attention's indexer: applies RoPE, caches its keys, and finds each token's best.

        A key scores sum(head_weights * relu(queries @ key)). Of equal scores, the earlier key wins.

        Args:
            qkv: float32 [tokens, (num_heads + 1) * head_dim]: each token's queries and its key. The
                queries of a token that sees no more than `top_k` keys may hold anything.
            cache: The indexer's own cache.
            heads: The indexer's, as one latent head.
            metadata: Where each token lies in its sequence and in the cache.
            head_weights: float32 [tokens, num_heads].
            top_k: How many keys a token attends to.

        Returns:
            An `AttentionMetadata.selection`, and the updated cache.
        """

    def convolve(
        self,
        x: jax.Array,
        weight: jax.Array,
        states: jax.Array,
        form: ConvForm,
        sequences: SequenceTable,
        bias: jax.Array | None = None,
    ) -> tuple[jax.Array, jax.Array]:
        """A causal depthwise convolution over time, with the steps around it that `form` names.

        Args:
            x: float32 [tokens, columns].
            weight: float32 [channels, kernel size]. The last column multiplies the current token.
            states: float32 [slots, kernel size - 1 + draft tokens, channels]: each sequence's
                latest inputs, oldest first. A sequence at position 0 starts from zeros.
            form: Which columns of x are convolved, and the activation, gates and norms.
            sequences: Which tokens form a sequence.
            bias: float32 [channels]: is added to the convolution's sums.

        Returns:
            float32 [tokens, channels], and the updated states.
        """

    def delta_rule(
        self,
        qkv: jax.Array,
        log_decay: jax.Array,
        beta: jax.Array,
        states: jax.Array,
        heads: DeltaHeads,
        sequences: SequenceTable,
    ) -> tuple[jax.Array, jax.Array]:
        """The gated delta net's recurrence. For each token and value head, with its state S:

            S *= exp(log_decay)
            S += beta * outer(k, v - k @ S)
            output = q @ S

        Args:
            qkv: float32 [tokens, 2 * num_k_heads + num_v_heads, head_dim], from `convolve`.
            log_decay: float32 [tokens, num_v_heads].
            beta: float32 [tokens, num_v_heads].
            states: float32 [slots, num_v_heads, head_dim, head_dim]. Each family orders a slot's
                values in its own way. A sequence at position 0 starts from zeros.
            heads: The numbers and the size of the heads.
            sequences: Which tokens form a sequence, and the slot of its state.

        Returns:
            float32 [tokens, num_v_heads, head_dim], and the updated states.
        """

    def selective_scan(
        self,
        x: jax.Array,
        dt: jax.Array,
        states: jax.Array,
        heads: MambaHeads,
        sequences: SequenceTable,
        *,
        a: jax.Array,
        d: jax.Array,
        z: jax.Array | None = None,
    ) -> tuple[jax.Array, jax.Array]:
        """Mamba-2's recurrence. For each token and head, with its state S:

            S = exp(dt * a) * S + outer(B, dt * x)
            output = (C @ S + d * x) * SiLU(z)

        Args:
            x: float32 [tokens, conv_dim]: x, B and C, from `convolve`.
            dt: float32 [tokens, num_heads]: the time steps, after their softplus.
            states: float32 [slots, num_heads, state_size, head_dim], as in `delta_rule`.
            heads: The numbers and sizes of the heads and their groups.
            sequences: Which tokens form a sequence, and the slot of its state.
            a: float32 [num_heads], negative.
            d: float32 [num_heads].
            z: float32 [tokens, columns], whose first `inner_size` columns are the gate, if any.

        Returns:
            float32 [tokens, inner_size], and the updated states.
        """

    def tile_tokens(self, heads: Heads, tokens: int, sequences: int) -> int:
        """How many tokens `attend` wants in a query tile, in a step of these padded sizes."""


@dataclass(frozen=True)
class XlaOps(ComposedOps):
    """The `xla` kernels: the float32 reference. They run on any device and take any size."""

    # By default, XLA on a CPU starts a step with whatever any layer can already compute, and keeps
    # all of that in memory.
    compiler_options: ClassVar[dict[str, Any]] = {
        "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"
    }
    allocate = staticmethod(jnp.zeros_like)
    take_rows = staticmethod(reference.take_rows)
    project = staticmethod(reference.project)
    attend = staticmethod(reference_attention.attend)
    select_keys = staticmethod(reference_sparse.select_keys)
    convolve = staticmethod(reference_conv.convolve)
    delta_rule = staticmethod(reference_delta.delta_rule)
    selective_scan = staticmethod(reference_mamba.selective_scan)

    def tile_tokens(self, heads: Heads, tokens: int, sequences: int) -> int:
        return min(TILE_TOKENS, ceil_div(tokens, sequences))
