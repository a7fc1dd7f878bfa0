"""A call of one operation, as data that can be compared, resized and sent to another process."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax

from llmdeploy.runner.split_tree import ARRAY_TYPES, SplitTree
from pallas_kernels.matrix import Matrix

_ARRAYS_AND_SPECS = (*ARRAY_TYPES, jax.ShapeDtypeStruct)


@dataclass(frozen=True)
class OpCall:
    """A method of `Ops` and its arguments by name. Each array is only a shape and a dtype."""

    operation: str
    split_arguments: SplitTree

    @classmethod
    def create(cls, operation: str, arguments: Mapping[str, Any]) -> OpCall:
        split = SplitTree.split(dict(arguments), _ARRAYS_AND_SPECS)
        specs = tuple(jax.ShapeDtypeStruct(array.shape, array.dtype) for array in split.arrays)
        return cls(operation, replace(split, arrays=specs))

    @property
    def arguments(self) -> dict[str, Any]:
        """A new dictionary each time, which the caller may change."""
        return self.split_arguments.join()

    @property
    def array_specs(self) -> list[jax.ShapeDtypeStruct]:
        return list(self.split_arguments.arrays)

    def with_arguments(self, **arguments: Any) -> OpCall:
        return OpCall.create(self.operation, self.arguments | arguments)

    def __call__(self, ops: Any, arrays: Sequence[Any]) -> Any:
        """Runs the operation on `arrays`, which are in the order of `array_specs`."""
        return getattr(ops, self.operation)(**self.split_arguments.join(arrays))

    @property
    def input_name(self) -> str:
        """The name of the argument that has a row for each token."""
        return next(name for name in ("x", "qkv", "rows") if name in self.arguments)

    @property
    def state_name(self) -> str | None:
        """The name of the KV cache or recurrent state, which is returned after the result."""
        return next((name for name in ("cache", "states") if name in self.arguments), None)

    @property
    def num_tokens(self) -> int:
        return self.arguments[self.input_name].shape[0]

    @property
    def matrices(self) -> list[Matrix]:
        return [leaf for leaf in jax.tree.leaves(self.arguments, is_matrix) if is_matrix(leaf)]

    def __str__(self) -> str:
        operands = [_describe_matrix(matrix) for matrix in self.matrices]
        if cache := self.arguments.get("cache"):
            heads = self.arguments["heads"]
            operands.append(f"{heads.num_heads}/{heads.num_kv_heads} heads of {heads.head_dim}")
            operands.append(f"{cache.cache_type.name} cache")
            if heads.sliding_window:
                operands.append(f"window {heads.sliding_window}")
        elif heads := self.arguments.get("heads"):
            operands.append(f"{self.arguments['states'].shape[1]} heads of {heads.head_dim}")
        tokens = "1 token" if self.num_tokens == 1 else f"{self.num_tokens} tokens"
        return f"{self.operation}({', '.join(operands)}) for {tokens}"


def _describe_matrix(matrix: Matrix) -> str:
    text = f"{matrix.format.name} {'x'.join(map(str, matrix.shape))}"
    return f"{text} in host" if matrix.pinned else text


def is_matrix(value: Any) -> bool:
    return isinstance(value, Matrix)


def arrays_in(tree: Any) -> list[Any]:
    """Returns the leaves of a pytree that are arrays, or specs of arrays."""
    return list(SplitTree.split(tree, _ARRAYS_AND_SPECS).arrays)


def total_bytes(tree: Any) -> int:
    return sum(math.prod(array.shape) * array.dtype.itemsize for array in arrays_in(tree))
