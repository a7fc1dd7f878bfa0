"""The forms of the causal convolution that recurrent layers begin with. Imports no JAX."""

from dataclasses import dataclass

from pallas_kernels.heads import DeltaHeads


@dataclass(frozen=True, kw_only=True)
class ConvForm:
    """What surrounds the convolution. By default it is Mamba's, SiLU(conv(x) + bias)."""

    # A row of the input may hold other projections too. Those of the convolution start here.
    first_column: int = 0
    # LFM2's form: the row holds B, C and x, and the result is C * conv(B * x), without SiLU.
    gated: bool = False
    # The delta net's form: keys then get the length 1, and queries 1 / sqrt(head_dim).
    normed_heads: DeltaHeads | None = None
    epsilon: float = 0.0  # is added to the sum of squares in those norms

    def input_columns(self, channels: int) -> list[int]:
        """The first column of each factor of the convolution's input."""
        offsets = (0, 2 * channels) if self.gated else (0,)
        return [self.first_column + offset for offset in offsets]

    def output_gate_column(self, channels: int) -> int:
        """The first column of C, in the gated form."""
        return self.first_column + channels
