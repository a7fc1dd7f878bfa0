"""A vision transformer's attention, on the language model's kernels, for one chunk of patches.

Every patch attends to all, but only a chunk is computed at a time, so that one compiled shape
serves any image. So `write_cache` first runs for every chunk, and then `forward` does.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from llmdeploy.arch.blocks.vision_attention import VisionAttention
from llmdeploy.layers.paged_attention import attend
from llmdeploy.layers.scope import Scope
from pallas_kernels.heads import PAGE_SIZE
from pallas_kernels.operands import AttentionMetadata, RMSNorm, cut_into_tiles


class PatchChunk(NamedTuple):
    """A run of an image's patches, padded to a fixed length."""

    span: Any  # int32 [3]: its first patch, its number of patches, and the whole image's
    grid_positions: Any  # int32 [patches, 2]: each one's row and column
    qkv: Any = None  # what `write_cache` gave for it


def write_cache(block: VisionAttention, scope: Scope, x: jax.Array) -> jax.Array:
    """Caches the chunk's keys and values, and returns them with its queries."""
    qkv = _project_qkv(block, scope, x)
    padding = block.heads.head_dim - block.head_dim
    qkv = jnp.pad(qkv, ((0, 0), (0, 0), (0, padding))).reshape(len(x), -1)
    metadata = _attention_metadata(block, scope)
    # The result is not needed, so each tile is put at position 0, with the least to attend to.
    metadata = replace(metadata, tiles=metadata.tiles.at[:, 2].set(0), horizons=None)
    attend(scope, qkv, block.heads, metadata)
    return qkv


def forward(
    block: VisionAttention, scope: Scope, x: jax.Array, residual: jax.Array | None
) -> jax.Array:
    attended = attend(scope, scope.metadata.qkv, block.heads, _attention_metadata(block, scope))
    attended = attended.reshape(len(x), block.num_heads, -1)[..., : block.head_dim]
    return scope.project(attended.reshape(x.shape), "attn_out", residual=residual)


def _project_qkv(block: VisionAttention, scope: Scope, x: jax.Array) -> jax.Array:
    """[patches, 3 * num_heads, head_dim]."""
    num_patches = len(x)
    head_dim = block.head_dim
    names = ["attn_qkv"] if block.fused_qkv else ["attn_q", "attn_k", "attn_v"]
    if block.layer_norm:
        qkv = scope.project(scope.layer_norm("ln1", x), *names)
    else:
        qkv = scope.project(x, *names, norm="ln1")
    qkv = qkv.reshape(num_patches, 3, block.num_heads, head_dim)
    if block.qkv_norm:
        gains = [scope.weights[f"attn_{name}_norm.weight"] for name in "qk"] + [jnp.ones(head_dim)]
        qkv = RMSNorm(jnp.stack(gains)[:, None], scope.norm_eps)(qkv)
    if not block.rotates_halves_apart:
        return qkv.reshape(num_patches, -1, head_dim)
    # The kernels pair a head's two halves, so swap its middle quarters in queries and keys alike.
    quarters = qkv[:, :2].reshape(num_patches, -1, 2, 2, head_dim // 4).swapaxes(2, 3)
    return jnp.concatenate([quarters.reshape(num_patches, -1, head_dim), qkv[:, 2]], 1)


def _attention_metadata(block: VisionAttention, scope: Scope) -> AttentionMetadata:
    """The image is one sequence, whose pages are the whole cache in order."""
    chunk: PatchChunk = scope.metadata
    first_patch, num_patches, patches_in_image = chunk.span
    padded_patches = len(chunk.grid_positions)
    num_pages = len(scope.state["data"])
    tile_tokens = scope.ops.tile_tokens(block.heads, padded_patches, 1)
    sequence, offset, count = cut_into_tiles(num_patches[None], tile_tokens, padded_patches)
    cos, sin = _cos_and_sin(block, chunk.grid_positions)
    return AttentionMetadata(
        live=jnp.stack([num_patches, (count > 0).sum()]),
        tiles=jnp.stack([offset, count, first_patch + offset, sequence], 1),
        page_table=jnp.arange(num_pages)[None],
        slot_mapping=jnp.minimum(
            first_patch + jnp.arange(padded_patches), num_pages * PAGE_SIZE - 1
        ),
        cos=cos,
        sin=sin,
        tile_tokens=tile_tokens,
        horizons=patches_in_image[None] - 1,
    )


def _cos_and_sin(block: VisionAttention, grid_positions: jax.Array) -> tuple[jax.Array, jax.Array]:
    pairs_per_axis = block.head_dim // 4
    frequencies = np.float32(block.rope_theta ** -(np.arange(pairs_per_axis) / pairs_per_axis))
    if block.rotates_halves_apart:
        grid_positions = grid_positions[:, ::-1]
    angles = (grid_positions[..., None] * frequencies).reshape(len(grid_positions), -1)
    cos = jnp.cos(angles)
    sin = jnp.sin(angles)
    padding = jnp.zeros((len(angles), block.heads.head_dim - block.head_dim))
    return jnp.concatenate([cos, cos, padding + 1], 1), jnp.concatenate([-sin, sin, padding], 1)
