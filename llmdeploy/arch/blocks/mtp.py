"""The input of a multi-token prediction (MTP) layer, which drafts tokens for its own model."""

from dataclasses import dataclass

from llmdeploy.arch.block import Block
from llmdeploy.arch.state import StateSpec
from llmdeploy.arch.tensor_list import TensorList
from llmdeploy.arch.tensors import Role
from pallas_kernels.heads import CacheType

MTP_HEAD_NORM = "nextn.shared_head_norm"  # replaces the model's final norm, if the file has it


@dataclass(frozen=True, kw_only=True)
class MtpInput(Block):
    """Projects a token's embedding and the previous token's final hidden state to one vector.

    It must be the first block of its layer.
    """

    role = Role.FEED_FORWARD

    hidden_size: int

    @property
    def anchor(self) -> str:
        return "nextn.eh_proj.weight"

    def declare_tensors(self, tensors: TensorList) -> None:
        tensors.linear("nextn.eh_proj", (self.hidden_size, 2 * self.hidden_size))
        tensors.norm("nextn.enorm")
        tensors.norm("nextn.hnorm")
        tensors.vector(f"{MTP_HEAD_NORM}.weight", (self.hidden_size,), optional=True)
        # Copies of the model's own embedding and head.
        tensors.unused("nextn.embed_tokens.weight")
        tensors.unused("nextn.shared_head_head.weight")

    def state(self, cache_type: CacheType, draft_tokens: int) -> dict[str, StateSpec]:
        """The final hidden states of the last step's last tokens, then that of the last draft."""
        return {"hidden": StateSpec((draft_tokens + 2, self.hidden_size))}
