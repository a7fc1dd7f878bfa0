"""The mixture of experts."""

from dataclasses import replace

import jax
from jax import lax

from llmdeploy.arch.blocks.moe import Moe
from llmdeploy.layers import mlp
from llmdeploy.layers.scope import Scope
from llmdeploy.layers.tensor_parallel import (
    TP_AXIS,
    all_reduce,
    on_first_device,
)
from pallas_kernels.composed import Mlp as MlpWeights
from pallas_kernels.operands import RMSNorm
from pallas_kernels.routing import Routing


def forward(block: Moe, scope: Scope, x: jax.Array, residual: jax.Array | None) -> jax.Array:
    """The routed experts' kernel adds the residual and the shared expert's result to its own."""
    shared_tp_size = block.shared_expert.tp_size if block.shared_expert else 1
    addend = _add_shared_expert(block, scope, x, on_first_device(residual, shared_tp_size))
    router_logits = _router_logits(block, scope, x)
    if block.tp_size == 1:
        addend = None if addend is None else all_reduce(addend, shared_tp_size)
    elif shared_tp_size == 1:
        addend = on_first_device(addend, block.tp_size)
    # If both are split, the addend is still a partial sum, and one all-reduce serves both.
    return all_reduce(_routed_experts(block, scope, x, router_logits, addend), block.tp_size)


def _add_shared_expert(
    block: Moe, scope: Scope, x: jax.Array, residual: jax.Array | None
) -> jax.Array | None:
    if not block.shared_expert:
        return residual
    if not scope.has("ffn_gate_inp_shexp"):
        return mlp.forward_on_device(block.shared_expert, scope, x, residual)
    normed = scope.rms_norm(block.norm)(x)
    gate_logit = (normed * scope.weights["ffn_gate_inp_shexp.weight"]).sum(1, keepdims=True)
    gated = jax.nn.sigmoid(gate_logit) * mlp.forward_on_device(block.shared_expert, scope, x, None)
    return gated if residual is None else residual + gated


def _router_logits(block: Moe, scope: Scope, x: jax.Array) -> jax.Array:
    if not block.router_has_norm:
        return scope.project(x, "ffn_gate_inp", norm=block.norm)
    # Here `ffn_gate_inp.scale` is the weight of the router's norm, and not the matrix's scale.
    norm = RMSNorm(scope.weights["ffn_gate_inp.scale"], scope.norm_eps)
    router = replace(scope.linear("ffn_gate_inp"), scale=None)
    logits = scope.ops_for_all("ffn_gate_inp").project(x, [router], scope.live, norm=norm)
    return logits * x.shape[1] ** -0.5


def _routed_experts(
    block: Moe, scope: Scope, x: jax.Array, router_logits: jax.Array, addend: jax.Array | None
) -> jax.Array:
    first_expert = None
    if block.expert_parallel:
        first_expert = lax.axis_index(TP_AXIS)[None] * block.num_local_experts
    selection_bias = scope.weights.get("exp_probs_b.bias")
    routing = Routing(block.router, router_logits, selection_bias, first_expert)
    experts = MlpWeights(
        norm=None if block.latent_size else scope.rms_norm(block.norm),
        gate=scope.linear("ffn_gate_exps") if block.gated else None,
        up=scope.linear("ffn_up_exps"),
        down=scope.linear("ffn_down_exps"),
        activation=block.activation,
    )
    inputs = ("ffn_gate_exps", "ffn_up_exps") if block.gated else ("ffn_up_exps",)
    ops = scope.ops_for_all(*inputs, "ffn_down_exps")
    if not block.latent_size:
        return ops.fused_moe(x, experts, routing, scope.live, addend)
    latent = scope.project(x, "ffn_latent_down", norm=block.norm)
    # The last projection is linear, so each device can apply it to its own partial sum.
    latent = ops.fused_moe(latent, experts, routing, scope.live)
    return scope.project(latent, "ffn_latent_up", residual=addend)
