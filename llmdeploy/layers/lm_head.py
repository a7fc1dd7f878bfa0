"""The final norm, and the projection to logits."""

import jax
import jax.numpy as jnp

from llmdeploy.arch.blocks.lm_head import LmHead
from llmdeploy.layers.scope import Scope
from llmdeploy.layers.tensor_parallel import (
    all_gather_columns,
)


def forward(block: LmHead, scope: Scope, x: jax.Array, residual: None) -> jax.Array:
    logits = scope.project(x, block.anchor.removesuffix(".weight"), norm=block.norm)
    logits = all_gather_columns(logits, block.tp_size)
    if block.logit_scale != 1:
        logits *= block.logit_scale
    if block.logit_softcap:
        return block.logit_softcap * jnp.tanh(logits / block.logit_softcap)
    return logits
