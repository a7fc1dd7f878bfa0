"""The scratch of the Pallas kernels' GEMM route: a float16 matrix, its input and its result."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from llmdeploy.arch.config import DeltaNet, LatentAttention, Layer, Mixer
from llmdeploy.plans.plan import ModelPlan
from pallas_kernels.gpu_sizes import gemm_bytes


def gemm_route_bytes(network: ModelPlan, mixers: Iterable[Mixer], layers: Iterable[Layer]) -> int:
    """At its fullest moment in those mixers, and in those layers' feed-forward networks."""
    tokens, width = network.capacity.steps[-1].tokens, network.model.hidden_size
    # Rows, columns, and bytes for each value of the result. A bias needs a copy of that.
    products = [(*shape, 8) for mixer in mixers for shape in _matrices(mixer, width)]
    has_scales = any(name.endswith(".scale") for name in network.tensors)
    for layer in layers:
        hidden = max(layer.hidden, layer.experts.shared_hidden if layer.experts else 0)
        products += [(2 * hidden, width, 4 if has_scales else 2), (width, hidden, 4)]
    most = 0
    for rows, columns, result_bytes in products:
        if weights := gemm_bytes(tokens, rows * columns, network.kernels.dequantized_bytes):
            most = max(most, weights + tokens * (rows * result_bytes + 2 * columns))
    return most


def _matrices(mixer: Mixer, width: int) -> Iterator[tuple[int, int]]:
    """The largest ones."""
    if isinstance(mixer, DeltaNet):
        yield mixer.delta.conv_dim, width
        yield width, mixer.delta.num_v_heads * mixer.delta.head_dim
    elif isinstance(mixer, LatentAttention):
        queries = mixer.heads.num_heads
        yield queries * (mixer.plain_size + mixer.heads.rotary_dim), mixer.query_rank or width
        yield width, queries * mixer.output_size
    else:
        heads = mixer.heads
        yield (heads.num_heads + 2 * heads.num_kv_heads) * heads.head_dim, width
        yield width, heads.num_heads * heads.head_dim
