"""The list in which a block declares its tensors."""

from collections.abc import Container, Mapping
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise, starmap
from typing import Any

from llmdeploy.arch.tensors import FusedRows, Role, Shape, Shard, TensorSpec, Weight

# The two ways to split a projection, as Megatron and vLLM name them. A block's first matrices are
# column-parallel and its last is row-parallel, so one all-reduce joins the devices' results.
COLUMN_PARALLEL = Shard(axis=-2)  # each device computes some of the outputs
ROW_PARALLEL = Shard(axis=-1)  # each device reads some of the inputs
EXPERT_PARALLEL = Shard(axis=0)  # each device holds some of a stack of experts, whole


@dataclass(frozen=True, kw_only=True)
class TensorList:
    """Names are GGUF's, without `blk.N.`. Shapes are the file's: [experts, outputs, inputs]."""

    hidden_size: int
    names_in_file: Container[str]
    role: Role
    anchor: str  # see `Block.anchor`
    model_wide_anchor: str  # the same for `model_wide_vector`, as a whole name
    tp_size: int = 1
    layer: int | None = None
    prefix: str = ""
    specs: list[TensorSpec] = field(default_factory=list)

    def part(self, *, tp_size: int, role: Role | None = None) -> TensorList:
        """The same list, for a part of a block that is split or placed by itself."""
        return replace(self, tp_size=tp_size, role=self.role if role is None else role)

    def has(self, name: str) -> bool:
        return self.prefix + name in self.names_in_file

    def vector(
        self,
        name: str,
        shape: Shape,
        shard: Shard | None = None,
        *,
        optional: bool = False,
        placeholder: float = 1.0,
    ) -> None:
        """Any tensor that is held as float32."""
        weight = self._weight(name, shape, shard)
        self._add(name, shape, [weight], optional=optional, placeholder=placeholder)

    def norm(self, name: str, size: int | None = None, *, bias: bool = False) -> None:
        shape = (size or self.hidden_size,)
        self.vector(f"{name}.weight", shape)
        if bias:
            self.vector(f"{name}.bias", shape, placeholder=0)

    def model_wide_vector(self, name: str, shape: Shape) -> None:
        """An optional tensor outside the layers, which the blocks of many layers read."""
        outside = replace(self, prefix="", layer=None, anchor=self.model_wide_anchor)
        outside.vector(name, shape, optional=True)

    def unused(self, name: str, shape: Shape = ()) -> None:
        """A tensor that a file may hold, and that is not loaded. Any shape passes by default."""
        self._add(name, shape, [], optional=True)

    def matrix(self, name: str, shape: Shape, shard: Shard | None = None) -> None:
        """A matrix alone, or a stack of them."""
        self._add(name, shape, [self._weight(name, shape, shard)], anchor=name, is_matrix=True)

    def table(self, name: str, shape: Shape) -> None:
        """A matrix whose rows are looked up by token."""
        weight = self._weight(name, shape, None)
        self._add(name, shape, [weight], anchor=name, is_matrix=True, is_table=True)

    def patch_matrix(self, name: str, shape: Shape) -> None:
        """A convolution [outputs, channels, height, width] whose stride is its size."""
        outputs, channels, height, width = shape
        weight = self._weight(name, (outputs, channels * height * width), None)
        self._add(name, shape, [weight], anchor=name, is_matrix=True, keeps_type=True)

    def linear(
        self,
        name: str,
        shape: Shape,
        shard: Shard | None = None,
        *,
        bias: bool = True,
        is_output: bool = False,
        can_pad: bool = False,
    ) -> None:
        """`name.weight`, with the bias and the scale that a file may give it."""
        matrix = f"{name}.weight"
        weight = self._weight(matrix, shape, shard)
        self._add(
            matrix,
            shape,
            [weight],
            anchor=matrix,
            is_matrix=True,
            is_output=is_output,
            can_pad=can_pad,
        )
        if bias:
            self._bias(name, shape, shard)
        self._scales(name, shape, shard, [name])

    def fused_linear(
        self,
        name: str,
        shape: Shape,
        projections: Mapping[str, tuple[FusedRows, Shard]],
    ) -> None:
        """One matrix of the file that is loaded as several projections, each by its own name."""
        weights = []
        for projection, (rows, shard) in projections.items():
            projection_shape = (*shape[:-2], rows.size, shape[-1])
            weight = self._weight(f"{projection}.weight", projection_shape, shard)
            weights.append(replace(weight, rows=rows))
        matrix = f"{name}.weight"
        self._add(matrix, shape, weights, anchor=matrix, is_matrix=True)
        self._scales(name, shape, shard, list(projections))

    def stacked_or_separate(
        self,
        fused_name: str,
        projections: Mapping[str, tuple[int, Shard]],
        stack: Shape = (),
    ) -> None:
        """Projections of the hidden state, by their outputs. A file may hold them as one matrix."""
        if not self.has(f"{fused_name}.weight"):
            for name, (outputs, shard) in projections.items():
                self.linear(name, (*stack, outputs, self.hidden_size), shard)
            return
        parts = {}
        start = 0
        for name, (outputs, shard) in projections.items():
            parts[name] = FusedRows(start, outputs), shard
            start += outputs
        self.fused_linear(fused_name, (*stack, start, self.hidden_size), parts)

    def interleaved(
        self, name: str, repeats: int, projections: Mapping[str, tuple[Shape, Shard]]
    ) -> None:
        """Projections of the hidden state that take turns in one matrix, `repeats` times over.

        Each is given by the lengths of its runs of rows in one turn.
        """
        period = sum(sum(lengths) for lengths, _ in projections.values())
        parts = {}
        start = 0
        for projection, (lengths, shard) in projections.items():
            runs = tuple(starmap(range, pairwise(accumulate(lengths, initial=start))))
            parts[projection] = FusedRows(0, repeats * period, period, runs), shard
            start += sum(lengths)
        self.fused_linear(name, (repeats * period, self.hidden_size), parts)

    def _bias(self, name: str, matrix_shape: Shape, shard: Shard | None) -> None:
        shape = matrix_shape[:-1]
        if shard and shard.axis == ROW_PARALLEL.axis:
            weight = self._weight(f"{name}.bias", shape, None)
            weight = replace(weight, on_first_device_only=self.tp_size > 1)
        else:
            bias_shard = shard and replace(shard, axis=shard.axis % len(matrix_shape))
            weight = self._weight(f"{name}.bias", shape, bias_shard)
        anchor = f"{name}.weight"
        self._add(f"{name}.bias", shape, [weight], anchor=anchor, optional=True, placeholder=0)

    def _scales(
        self, name: str, matrix_shape: Shape, shard: Shard | None, users: list[str]
    ) -> None:
        """NVFP4 files have one factor for each matrix, which all of its projections use."""
        shape = matrix_shape[:-2] or (1,)
        is_stack = len(matrix_shape) > 2
        scale_shard = shard if is_stack and shard == EXPERT_PARALLEL else None
        weights = [self._weight(f"{user}.scale", shape, scale_shard) for user in users]
        self._add(f"{name}.scale", shape, weights, anchor=f"{name}.weight", optional=True)
        self.unused(f"{name}.input_scale", shape)  # for 4-bit activations, which we do not use

    def _weight(self, name: str, shape: Shape, shard: Shard | None) -> Weight:
        if shard is None or self.tp_size == 1:
            return Weight(self.prefix + name, shape)
        shard = replace(shard, axis=shard.axis % len(shape))
        local_shape = list(shape)
        local_shape[shard.axis] = shard.local_length(shape[shard.axis], self.tp_size)
        return Weight(self.prefix + name, tuple(local_shape), shard=shard, tp_size=self.tp_size)

    def _add(
        self,
        name: str,
        shape: Shape,
        weights: list[Weight],
        *,
        anchor: str = "",
        optional: bool = False,
        **fields: Any,
    ) -> None:
        if optional and not self.has(name):
            return
        spec = TensorSpec(
            name=self.prefix + name,
            shape=shape,
            role=self.role,
            layer=self.layer,
            weights=tuple(weights),
            anchor=self.prefix + (anchor or self.anchor),
            **fields,
        )
        self.specs.append(spec)
