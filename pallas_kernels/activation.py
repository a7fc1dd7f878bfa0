"""The gated activations of feed-forward layers, written once for every kind of kernel."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class GatedActivation:
    """g * sigmoid(slope * g + cubic * g^3) * (up + up_offset). The defaults are SwiGLU."""

    slope: float = 1.0
    cubic: float = 0.0
    limit: float | None = None  # caps the gate, and both signs of `up`
    up_offset: float = 0.0

    def __call__(
        self, gate: Any, up: Any, exp: Callable, maximum: Callable, minimum: Callable
    ) -> Any:
        if self.limit is not None:
            gate, up = minimum(gate, self.limit), minimum(maximum(up, -self.limit), self.limit)
        slope = gate * gate * -self.cubic - self.slope if self.cubic else -self.slope
        return gate / (1.0 + exp(gate * slope)) * (up + self.up_offset if self.up_offset else up)
