"""Rotary position embeddings (RoPE): linear, YaRN and LongRoPE scaling, and M-RoPE for images."""

import math
from dataclasses import dataclass, replace

import numpy as np

from llmdeploy.arch.settings import Settings
from llmdeploy.arch.tensor_list import TensorList
from llmdeploy.checkpoint.tensor_names import ROPE_DIVISORS

LONG_ROPE_DIVISORS = "rope_factors_long.weight"
SHORT_ROPE_DIVISORS = "rope_factors_short.weight"


@dataclass(frozen=True, kw_only=True)
class Yarn:
    """YaRN scales only the low frequencies.

    A pair that turns fewer than `beta_slow` times within the original context is scaled fully, and
    one that turns more than `beta_fast` times not at all.
    """

    original_context_length: int
    beta_fast: float
    beta_slow: float
    truncate: bool  # the ramp between the two starts and ends on whole pairs


@dataclass(frozen=True, kw_only=True)
class Rope:
    theta: float
    scaling_factor: float = 1.0  # positions are divided by this
    yarn: Yarn | None = None
    mscale: float = 1.0  # multiplies the cosines and sines
    uses_divisors: bool = True  # frequencies are divided by the file's `rope_freqs`, if it has them
    # LongRoPE has two sets of divisors, and takes the long one for a context beyond this. 0: none.
    short_context: int = 0
    mrope_sections: tuple[int, ...] = ()  # how many pairs follow an image's time, row and column

    def divisor_tensor(self, context: int) -> str | None:
        """LongRoPE goes by the planned context, so that a cached key never has to change."""
        if self.short_context:
            return LONG_ROPE_DIVISORS if context > self.short_context else SHORT_ROPE_DIVISORS
        return ROPE_DIVISORS if self.uses_divisors else None

    def declare_tensors(self, tensors: TensorList, rotary_dim: int) -> None:
        for context in (self.short_context, self.short_context + 1):
            if name := self.divisor_tensor(context):
                tensors.model_wide_vector(name, (rotary_dim // 2,))

    def frequencies(self, rotary_dim: int) -> np.ndarray:
        """The angle by which each pair of a head turns from one position to the next."""
        pair = np.arange(rotary_dim // 2)
        scaled_fraction = np.ones(len(pair))
        if self.yarn:
            fast = self._pair_that_turns(self.yarn.beta_fast, self.yarn, rotary_dim)
            slow = self._pair_that_turns(self.yarn.beta_slow, self.yarn, rotary_dim)
            if self.yarn.truncate:
                fast = math.floor(fast)
                slow = math.ceil(slow)
            low = max(fast, 0)
            high = min(slow, rotary_dim - 1)
            scaled_fraction = np.clip((pair - low) / max(high - low, 1e-3), 0, 1)
        unscaled = self.theta ** (-2 * pair / rotary_dim)
        return unscaled * (1 - scaled_fraction + scaled_fraction / self.scaling_factor)

    def _pair_that_turns(self, times: float, yarn: Yarn, rotary_dim: int) -> float:
        wavelength = yarn.original_context_length / (times * math.tau)
        return rotary_dim / 2 * math.log(wavelength, self.theta)

    def mrope_axes(self, rotary_dim: int) -> np.ndarray:
        """For each pair, 0 for time, 1 for row or 2 for column.

        The three take turns until an axis has used up its section. Its turns then go to time.
        """
        turn, axis = np.divmod(np.arange(rotary_dim // 2) % max(1, sum(self.mrope_sections)), 3)
        return np.where(turn < np.array(self.mrope_sections or (0, 0, 0))[axis], axis, 0)


def read_rope(settings: Settings) -> Rope:
    kind = str(settings.value("rope.scaling.type", "linear"))
    factor = settings.number("rope.scaling.factor", 0) or settings.number("rope.scale_linear", 0)
    rope = Rope(
        theta=settings.number("rope.freq_base", 1e4),
        scaling_factor=factor or 1.0,
        mscale=settings.number("rope.scaling.attn_factor", 1),
    )
    if LONG_ROPE_DIVISORS in settings.header.tensors and kind in ("linear", "longrope"):
        return replace(rope, short_context=settings.integer("rope.scaling.original_context_length"))
    if kind == "linear":
        return rope
    if kind == "none":
        return replace(rope, scaling_factor=1.0)
    if kind != "yarn" or rope.theta <= 1:
        raise settings.refusal(f"RoPE scaling of type {kind!r:.60} is not supported")
    settings.require("rope.scaling.yarn_ext_factor", 1)
    settings.require("rope.scaling.yarn_attn_factor", 1)
    yarn = Yarn(
        original_context_length=settings.integer(
            "rope.scaling.original_context_length", settings.integer("context_length")
        ),
        beta_fast=settings.number("rope.scaling.yarn_beta_fast", 32),
        beta_slow=settings.number("rope.scaling.yarn_beta_slow", 1),
        truncate=settings.flag("rope.scaling.yarn_truncate", True),
    )
    mscale = rope.mscale * (1 + 0.1 * math.log(rope.scaling_factor))
    return replace(rope, yarn=yarn, mscale=mscale)


def read_mrope_sections(settings: Settings) -> tuple[int, ...]:
    sections = settings.value("rope.dimension_sections", [])
    is_list = isinstance(sections, list) and all(type(size) is int for size in sections)
    if not is_list or len(sections) not in (0, 3, 4):
        raise settings.refusal("rope.dimension_sections must be three or four whole numbers")
    return tuple(sections[:3])
