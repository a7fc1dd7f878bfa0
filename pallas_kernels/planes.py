"""Packs n-bit values into 32-bit words so that a shift and a mask unpack several at once.

A word is cut into equal slots (four bytes for a CPU's dot product, two halves for a GPU's), and a
*bundle* is one value for each slot. A value's bits are split over planes of 8, 4, 2 or 1 bits, so
that the bundles of a plane fill its words exactly.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any

import numpy as np

UNUSED = -1


def shifted(word: Any, left: int) -> Any:
    return word << left if left > 0 else word >> -left if left else word


@dataclass(frozen=True)
class Plane:
    first_word: int
    words: int
    width: int
    position: int  # of the plane's lowest bit within a value


@dataclass(frozen=True)
class Packing:
    bundles: int
    bits: int
    slot_bits: int

    @property
    def slots(self) -> int:
        return 32 // self.slot_bits

    @cached_property
    def planes(self) -> tuple[Plane, ...]:
        planes, word, position = [], 0, 0
        for width in (16, 8, 4, 2, 1):
            if self.bits & width:
                words = -(-self.bundles * width // self.slot_bits)
                planes.append(Plane(word, words, width, position))
                word, position = word + words, position + width
        return tuple(planes)

    @property
    def words(self) -> int:
        return sum(plane.words for plane in self.planes)

    def in_every_slot(self, value: int) -> int:
        """The int32 that holds `value` in each slot."""
        word = sum(value << self.slot_bits * slot for slot in range(self.slots))
        return word - (word >> 31 << 32)

    def arrange(self, addresses: np.ndarray) -> np.ndarray:
        """Maps the bits of [..., bundles, slots, bits] to their places in [..., words, 32]."""
        lead = addresses.shape[:-3]
        out = np.full((*lead, self.words, self.slots, self.slot_bits), UNUSED)
        for plane in self.planes:
            bits = addresses[..., plane.position : plane.position + plane.width]
            for bundle in range(self.bundles):
                word, shift = self._locate(plane, bundle)
                out[..., word, :, shift : shift + plane.width] = bits[..., bundle, :, :]
        return out.reshape(*lead, self.words, 32)

    def parts(
        self, word: Callable[[int], Any], bundle: int, lift: int = 0
    ) -> Iterator[tuple[Any, int]]:
        """For each plane of a bundle: its word shifted into place, and the mask of its bits.

        Words are anything with integer operators. Values land `lift` bits above a slot's bottom.
        """
        for plane in self.planes:
            index, shift = self._locate(plane, bundle)
            place = plane.position + lift
            yield (
                shifted(word(index), place - shift),
                self.in_every_slot((1 << plane.width) - 1 << place),
            )

    def unpack(self, word: Callable[[int], Any], bundle: int) -> Any:
        """One bundle, with a value at the bottom of each slot."""
        return reduce(operator.or_, (part & mask for part, mask in self.parts(word, bundle)))

    def _locate(self, plane: Plane, bundle: int) -> tuple[int, int]:
        word, shift = divmod(bundle * plane.width, self.slot_bits)
        return plane.first_word + word, shift
