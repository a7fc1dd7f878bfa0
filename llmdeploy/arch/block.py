"""A block is one step of a layer, such as attention or an MLP. It declares all that it needs.

The planner, the loader and the runner ask the block, and never test its type. To add a kind of
block, subclass `Block` in `arch/blocks/`, write its forward pass in `llmdeploy/layers/`, and pair
the two in `layers/registry.py`.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar, Self

from llmdeploy.arch.state import StateSpec
from llmdeploy.arch.tensor_list import TensorList
from llmdeploy.arch.tensors import Role
from llmdeploy.arch.work import Work
from pallas_kernels.heads import CACHE_TYPES, CacheType

# Every kernel family takes matrices whose rows and columns are multiples of this.
SHARD_MULTIPLE = 32


@dataclass(frozen=True)
class TensorParallel:
    """A request to split a block among devices."""

    size: int
    expert_parallel: bool  # experts are dealt out whole, instead of each being split
    # Whether the block with this output matrix may be split. Its quantization can forbid it.
    allows: Callable[[str], bool]


@dataclass(frozen=True, kw_only=True)
class Block:
    """Sizes are those of the whole model. Equal blocks share their compiled code."""

    role: ClassVar[Role]
    tp_size: int = 1  # the devices that it is split among

    @property
    def anchor(self) -> str:
        """The matrix whose site the block's norms and other small tensors follow."""
        raise NotImplementedError

    @property
    def shared_inputs(self) -> tuple[str, ...]:
        """The entries of `Scope.shared` that it reads, which earlier layers have written."""
        return ()

    def declare_tensors(self, tensors: TensorList) -> None:
        raise NotImplementedError

    def state(self, cache_type: CacheType, draft_tokens: int) -> dict[str, StateSpec]:
        """What one device keeps between steps. A step may hold `draft_tokens` for a sequence."""
        return {}

    def work(self, hidden_size: int) -> Work:
        return Work()

    def sharded(self, split: TensorParallel) -> Self:
        """The block split among devices. If it cannot be, every device computes all of it."""
        return self


@dataclass(frozen=True)
class Layer:
    """Blocks in order, each of which adds its result to the residual stream."""

    blocks: tuple[Block, ...]
    # If given, each block's result passes through its norm before it is added ("sandwich norms").
    post_norms: tuple[str, ...] = ()
    # If given, a LayerNorm of the residual stream follows each block, as in BERT ("post-LN").
    stream_norms: tuple[str, ...] = ()
    residual_scale: float = 1.0  # multiplies each block's result before it is added
    has_output_scale: bool = False  # a tensor of the file may scale the layer's result
    # The earlier layer whose KV cache this layer's first block attends to, having none of its own.
    kv_source: int | None = None

    @property
    def anchor(self) -> str:
        """The matrix at whose site the layer keeps its state."""
        attention = [block for block in self.blocks if block.role == Role.ATTENTION]
        return (attention or self.blocks)[0].anchor

    @property
    def has_state(self) -> bool:
        return any(block.state(CACHE_TYPES["f16"], draft_tokens=0) for block in self.blocks)

    def split_before_feed_forward(self) -> tuple[Layer, Layer]:
        """Its first block and its others, as two layers that together do the same."""
        first = replace(self._with_blocks(slice(1)), has_output_scale=False)
        return first, self._with_blocks(slice(1, None))

    def _with_blocks(self, part: slice) -> Layer:
        return replace(
            self,
            blocks=self.blocks[part],
            post_norms=self.post_norms[part],
            stream_norms=self.stream_norms[part],
        )

    @property
    def shared_inputs(self) -> list[str]:
        return [name for block in self.blocks for name in block.shared_inputs]

    def declare_tensors(self, tensors_of: Callable[[Block], TensorList]) -> None:
        for block in self.blocks:
            block.declare_tensors(tensors_of(block))
        tensors = tensors_of(self.blocks[-1])
        for name in self.post_norms:
            tensors.norm(name)
        for name in self.stream_norms:
            tensors.norm(name, bias=True)
        if self.has_output_scale:
            tensors.vector("layer_output_scale.weight", (1,), optional=True)

    def work(self, hidden_size: int) -> list[Work]:
        return [block.work(hidden_size) for block in self.blocks]
