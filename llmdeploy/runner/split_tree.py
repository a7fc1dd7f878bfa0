"""Splits a pytree into its arrays and everything else."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

ARRAY_TYPES = (jax.Array, np.ndarray)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SplitTree:
    """Any pytree, in a form of which `jit` traces the arrays and takes the rest as static."""

    arrays: tuple[Any, ...]
    treedef: Any = field(metadata={"static": True})
    static_leaves: tuple[Any, ...] = field(metadata={"static": True})  # None in an array's place

    @classmethod
    def split(cls, tree: Any, array_types: tuple[type, ...] = ARRAY_TYPES) -> SplitTree:
        leaves, treedef = jax.tree.flatten(tree)
        return cls(
            arrays=tuple(leaf for leaf in leaves if isinstance(leaf, array_types)),
            treedef=treedef,
            static_leaves=tuple(None if isinstance(leaf, array_types) else leaf for leaf in leaves),
        )

    def join(self, arrays: Iterable[Any] | None = None) -> Any:
        """Rebuilds the pytree, with `arrays` in the place of its own if they are given."""
        remaining = iter(self.arrays if arrays is None else arrays)
        leaves = [next(remaining) if leaf is None else leaf for leaf in self.static_leaves]
        return self.treedef.unflatten(leaves)
