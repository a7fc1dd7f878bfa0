"""LFM2's gated short convolution: out(C * conv(B * x)), where B, C and x are projections."""

import jax

from llmdeploy.arch.blocks.short_conv import ShortConv
from llmdeploy.layers import recurrent
from llmdeploy.layers.scope import Scope
from llmdeploy.layers.tensor_parallel import row_parallel_project
from pallas_kernels.conv_form import ConvForm


def forward(block: ShortConv, scope: Scope, x: jax.Array, residual: jax.Array | None) -> jax.Array:
    projected = scope.project(x, "shortconv.in_proj", norm="attn_norm")
    y = recurrent.convolve(scope, projected, "shortconv.conv", ConvForm(gated=True))
    y = recurrent.after_state_is_written(scope, y)
    return row_parallel_project(scope, y, "shortconv.out_proj", residual, block.tp_size)
