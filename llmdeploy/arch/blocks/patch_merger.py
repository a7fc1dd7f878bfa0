"""The last block of a vision encoder: it turns each square of patches into one token."""

from dataclasses import dataclass

from llmdeploy.arch.block import Block
from llmdeploy.arch.tensor_list import TensorList
from llmdeploy.arch.tensors import Role


def deepstack_prefix(layer: int) -> str:
    return f"v.deepstack.{layer}."


@dataclass(frozen=True, kw_only=True)
class PatchMerger(Block):
    role = Role.HEAD

    merge_size: int  # patches along one side of a token
    output_size: int  # the language model's hidden size
    # The results of these layers are merged too, for the language model's first layers (DeepStack).
    deepstack_layers: tuple[int, ...] = ()

    @property
    def patches_per_token(self) -> int:
        return self.merge_size**2


@dataclass(frozen=True, kw_only=True)
class MlpPatchMerger(PatchMerger):
    """Qwen's: an MLP over the concatenated patches."""

    @property
    def anchor(self) -> str:
        return "mm.2.weight"

    def declare_tensors(self, tensors: TensorList) -> None:
        merged_size = self.patches_per_token * tensors.hidden_size
        tensors.norm("v.post_ln", bias=True)
        tensors.linear("mm.0", (merged_size, merged_size))
        tensors.linear("mm.2", (self.output_size, merged_size))
        for prefix in map(deepstack_prefix, self.deepstack_layers):
            tensors.norm(f"{prefix}norm", merged_size, bias=True)
            tensors.linear(f"{prefix}fc1", (merged_size, merged_size))
            tensors.linear(f"{prefix}fc2", (self.output_size, merged_size))


@dataclass(frozen=True, kw_only=True)
class PoolingPatchMerger(PatchMerger):
    """Gemma's: a projection of the patches' mean."""

    @property
    def anchor(self) -> str:
        return "mm.input_projection.weight"

    def declare_tensors(self, tensors: TensorList) -> None:
        for name in ("v.std_bias", "v.std_scale"):
            tensors.vector(name, (tensors.hidden_size,), optional=True)
        tensors.linear("mm.input_projection", (self.output_size, tensors.hidden_size))
