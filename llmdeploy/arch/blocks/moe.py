"""The mixture of experts (MoE), with or without a shared expert."""

from dataclasses import dataclass, replace
from typing import Self

from llmdeploy.arch.block import Block, TensorParallel
from llmdeploy.arch.blocks.mlp import SILU, Mlp, read_mlp
from llmdeploy.arch.settings import Settings
from llmdeploy.arch.tensor_list import COLUMN_PARALLEL, EXPERT_PARALLEL, ROW_PARALLEL, TensorList
from llmdeploy.arch.tensors import Role
from llmdeploy.arch.work import RoutedExperts, Work
from pallas_kernels.activation import GatedActivation
from pallas_kernels.router import Router

# Values of expert_gating_func.
_SOFTMAX = 1
_SIGMOID = 2


@dataclass(frozen=True, kw_only=True)
class Moe(Block):
    """`tp_size` is that of the routed experts. The shared expert is split by itself."""

    role = Role.FEED_FORWARD

    num_experts: int
    intermediate_size: int  # of one expert
    router: Router
    activation: GatedActivation = SILU
    gated: bool = True
    # If set, the routed experts work on a projection of this size, which another turns back.
    latent_size: int = 0
    norm: str = "ffn_norm"
    router_has_norm: bool = False  # the router's input has a norm of its own, as in Gemma 4
    shared_expert: Mlp | None = None
    expert_parallel: bool = False  # devices hold whole experts, instead of a part of each

    @property
    def anchor(self) -> str:
        return "ffn_gate_inp.weight"

    @property
    def num_local_experts(self) -> int:
        return self.num_experts // self.tp_size if self.expert_parallel else self.num_experts

    def with_shared_expert(self, intermediate_size: int) -> Self:
        """A size of 0 stands for none."""
        if not intermediate_size:
            return self
        shared_expert = Mlp(
            intermediate_size=intermediate_size,
            activation=self.activation,
            gated=self.gated,
            norm=self.norm,
            suffix="_shexp",
        )
        return replace(self, shared_expert=shared_expert)

    def declare_tensors(self, tensors: TensorList) -> None:
        hidden_size = tensors.hidden_size
        tensors.norm(self.norm)
        tensors.matrix("ffn_gate_inp.weight", (self.num_experts, hidden_size))
        for bias in ("ffn_gate_inp.bias", "exp_probs_b.bias"):
            tensors.vector(bias, (self.num_experts,), optional=True, placeholder=0)
        if self.router_has_norm:
            tensors.vector("ffn_gate_inp.scale", (hidden_size,))
        if self.latent_size:
            tensors.linear("ffn_latent_down", (self.latent_size, hidden_size))
            tensors.linear("ffn_latent_up", (hidden_size, self.latent_size), bias=False)
        experts = tensors.part(tp_size=self.tp_size, role=Role.EXPERTS)
        self._declare_experts(replace(experts, hidden_size=self.latent_size or hidden_size))
        if self.shared_expert:
            self.shared_expert.declare_tensors(tensors.part(tp_size=self.shared_expert.tp_size))
            tensors.vector("ffn_gate_inp_shexp.weight", (hidden_size,), optional=True)

    def _declare_experts(self, tensors: TensorList) -> None:
        up_shard = EXPERT_PARALLEL if self.expert_parallel else COLUMN_PARALLEL
        down_shard = EXPERT_PARALLEL if self.expert_parallel else ROW_PARALLEL
        up = (self.intermediate_size, up_shard)
        inputs = {"ffn_gate_exps": up, "ffn_up_exps": up} if self.gated else {"ffn_up_exps": up}
        tensors.stacked_or_separate("ffn_gate_up_exps", inputs, stack=(self.num_experts,))
        down_shape = (self.num_experts, tensors.hidden_size, self.intermediate_size)
        tensors.linear("ffn_down_exps", down_shape, down_shard, is_output=True)

    def work(self, hidden_size: int) -> Work:
        shared = self.shared_expert.work(hidden_size) if self.shared_expert else Work()
        parts_of_an_expert = 1 if self.expert_parallel else self.tp_size
        return Work(
            intermediate_size=shared.intermediate_size,
            experts=RoutedExperts(
                num_experts=self.num_experts,
                num_local_experts=self.num_local_experts,
                top_k=self.router.top_k,
                intermediate_size=self.intermediate_size // parts_of_an_expert,
                input_size=self.latent_size or hidden_size,
            ),
            # One all-reduce serves the routed experts and the shared one.
            all_reduces=max(int(self.tp_size > 1), shared.all_reduces),
            extra_launch_fraction=0.8,
            extra_gemm_launches=9,
        )

    def sharded(self, split: TensorParallel) -> Self:
        block = self
        if self.shared_expert:
            block = replace(block, shared_expert=self.shared_expert.sharded(split))
        size_to_split = self.num_experts if split.expert_parallel else self.intermediate_size
        if size_to_split % split.size or not split.allows("ffn_down_exps.weight"):
            return block
        return replace(block, tp_size=split.size, expert_parallel=split.expert_parallel)


def has_experts(settings: Settings) -> bool:
    return settings.integer("expert_count", 0) > 0


def read_moe(settings: Settings, layer: int) -> Moe:
    num_experts = settings.integer("expert_count")
    top_k = settings.integer("expert_used_count", layer=layer)
    intermediate_size = settings.integer("expert_feed_forward_length", 0, layer)
    intermediate_size = intermediate_size or read_mlp(settings, layer).intermediate_size
    num_groups = settings.integer("expert_group_count", 0) or 1
    top_k_groups = settings.integer("expert_group_used_count", 0) or 1
    group_size = num_experts // num_groups
    if (
        num_experts % num_groups
        or (num_groups > 1 and group_size < 2)  # a group is ranked by its two best experts
        or top_k_groups > num_groups
        or top_k > group_size * top_k_groups
    ):
        raise settings.refusal(
            f"it uses {top_k} of {num_experts} experts, in {top_k_groups} of {num_groups} groups"
        )
    router = Router(
        top_k=top_k,
        scale=settings.number("expert_weights_scale", 0) or 1.0,
        num_groups=num_groups,
        top_k_groups=top_k_groups,
    )
    return Moe(num_experts=num_experts, intermediate_size=intermediate_size, router=router)


def read_scored_moe(settings: Settings, layer: int, *, normalized: bool = False) -> Moe:
    """For families whose files say how the router scores, as DeepSeek's do.

    The scores are sigmoids unless the file says otherwise. `normalized` is the family's default.
    """
    scoring = settings.integer("expert_gating_func", 0) or _SIGMOID
    if scoring not in (_SOFTMAX, _SIGMOID):
        raise settings.refusal(f"expert_gating_func {scoring} is not supported")
    moe = read_moe(settings, layer)
    router = replace(
        moe.router,
        sigmoid=scoring == _SIGMOID,
        normalized=settings.flag("expert_weights_norm", normalized),
    )
    return replace(moe, router=router)


def read_feed_forward(settings: Settings, layer: int) -> Mlp | Moe:
    """For families whose dense and sparse models differ in nothing else."""
    return read_moe(settings, layer) if has_experts(settings) else read_mlp(settings, layer)
