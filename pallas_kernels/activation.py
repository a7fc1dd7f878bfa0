"""The gated activations of feed-forward layers, written once for every kind of kernel."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

# Abramowitz and Stegun's 7.1.26 gives erfc(z) within 1.5e-7, as exp(-z^2) times a polynomial in
# 1 / (1 + p z). These are p, and the coefficients from the fifth power down to the first.
_ERFC_P = 0.3275911
_ERFC_COEFFICIENTS = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)


@dataclass(frozen=True)
class GatedActivation:
    """Computes gate * sigmoid(slope * gate + cubic * gate^3) * (up + up_offset).

    The defaults give SwiGLU. The tanh approximation of GELU is of this form too, with a cubic
    term. gpt-oss uses a slope, a limit and an offset. A network without a gate passes its one
    projection as `gate`, and 1 as `up`.
    """

    slope: float = 1.0
    cubic: float = 0.0
    limit: float | None = None  # first clamps `gate` from above, and `up` from both sides
    up_offset: float = 0.0
    squared_relu: bool = False  # max(gate, 0)^2 takes the place of gate * sigmoid(...)
    exact_gelu: bool = False  # GELU by the error function takes that place

    def __call__(
        self, gate: Any, up: Any, exp: Callable, maximum: Callable, minimum: Callable
    ) -> Any:
        """Combines the outputs of the gate and up projections, which have the same shape.

        The caller supplies the three functions for its own kind of value: NumPy or JAX arrays, or
        the values of a kernel that is being generated.
        """
        if self.limit is not None:
            gate = minimum(gate, self.limit)
            up = minimum(maximum(up, -self.limit), self.limit)
        if self.squared_relu:
            positive = maximum(gate, 0.0)
            activated = positive * positive
        elif self.exact_gelu:
            activated = _exact_gelu(gate, exp, maximum)
        else:
            negated_slope = gate * gate * -self.cubic - self.slope if self.cubic else -self.slope
            activated = gate / (1.0 + exp(gate * negated_slope))
        if self.up_offset:
            up = up + self.up_offset
        return activated * up

    def combine(
        self, products: Sequence[Any], exp: Callable, maximum: Callable, minimum: Callable
    ) -> Any:
        """The same for a kernel's products: those of gate and up, or of one ungated projection."""
        up = products[1] if len(products) == 2 else 1.0
        return self(products[0], up, exp, maximum, minimum)


def _exact_gelu(x: Any, exp: Callable, maximum: Callable) -> Any:
    """max(x, 0) - |x| / 2 * erfc(|x| / sqrt(2)), since not every kernel has an erf."""
    magnitude = maximum(x, x * -1.0)
    t = 1.0 / (magnitude * (_ERFC_P * 0.5**0.5) + 1.0)
    polynomial = t * _ERFC_COEFFICIENTS[0]
    for coefficient in _ERFC_COEFFICIENTS[1:]:
        polynomial = (polynomial + coefficient) * t
    return maximum(x, 0.0) - magnitude * 0.5 * polynomial * exp(x * x * -0.5)
