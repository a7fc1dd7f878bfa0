"""What a block does for a token, in terms that the planner can turn into time and scratch memory.

The planner counts the matrix multiplications from the block's tensors. This is the rest. All sizes
are those of one device.
"""

from dataclasses import dataclass

from pallas_kernels.heads import Heads


@dataclass(frozen=True, kw_only=True)
class Recurrence:
    """A causal convolution, then any state that every token reads and updates."""

    state_size: int = 0  # float32 values for each sequence
    operations_per_value: int = 0  # the time of a token's update, in operations of attention
    head_dim: int = 0  # neighbouring columns of the state that decay together
    run_lengths: tuple[int, ...]  # of the features that a kernel cuts into whole vectors or warps
    conv_dim: int
    conv_kernel_size: int


@dataclass(frozen=True, kw_only=True)
class RoutedExperts:
    num_experts: int
    num_local_experts: int  # fewer than `num_experts` under expert parallelism
    top_k: int
    intermediate_size: int
    input_size: int  # and the size of an expert's output: the hidden size, or a latent one


@dataclass(frozen=True, kw_only=True)
class Work:
    attention: Heads | None = None
    top_k: int = 0  # in sparse attention, the most keys that a token attends to
    indexer: Heads | None = None  # which selects those keys, unless an earlier layer's has
    recurrence: Recurrence | None = None
    intermediate_size: int = 0  # of an MLP that every token passes through
    experts: RoutedExperts | None = None

    # For attention and recurrences: the float32 values of a token that are alive at the block's
    # fullest moment, and the [outputs, inputs] of the largest matrices that it multiplies at once.
    activation_size: int = 0
    largest_matrices: tuple[tuple[int, int], ...] = ()

    all_reduces: int = 0
    # Kernel launches beyond those of a llama layer: as a fraction of that layer's for the fused
    # kernels (cpu and pallas), and as a count for the gemm kernels.
    extra_launch_fraction: float = 0.0
    extra_gemm_launches: int = 0
