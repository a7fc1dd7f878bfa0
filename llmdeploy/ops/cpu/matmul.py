"""The matmul kernel: a norm, the products with up to three matrices, bias, gate and residual.

It runs two parallel loops, with a barrier after each:

1. A task for each row of activations applies the norm, and quantizes the row.
2. A task for each tile of 32 output features multiplies that tile's weights by all the rows, a few
   at a time, so the weights come from memory once. With a gate, it does that tile of both matrices.
   With experts, there is a task for each tile of each expert in use, over that expert's rows.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from llmdeploy.ops.cpu import jit
from llmdeploy.ops.cpu.activations import QuantizeActivations
from llmdeploy.ops.cpu.codegen import F32, F32_BYTES, I64, I64_BYTES, Function, Value, vector
from llmdeploy.ops.cpu.expert_groups import ExpertGroups
from llmdeploy.ops.cpu.handler import Buffers, Handler
from llmdeploy.ops.cpu.microkernel import Microkernel
from llmdeploy.ops.cpu.records import PREFETCH_BYTES
from llmdeploy.ops.cpu.sizes import LINE_BYTES
from pallas_kernels.activation import GatedActivation
from pallas_kernels.formats import Format
from pallas_kernels.lanes import TILE_ROWS, lanes

_MAX_ROWS_ON_ONE_THREAD = 4  # so few rows are quantized without the thread pool
_MAX_INT16_BLOCK = 32  # columns; see `MAX_INT16_LEVEL`
_OUTPUT_BYTES = F32_BYTES * TILE_ROWS  # one token's results for one tile
_OUTPUT_VECTOR = vector(F32, TILE_ROWS)


@dataclass(frozen=True)
class Matmul(Handler):
    """The kernel behind `project`.

    Its inputs are live, x and matrix0, matrix1, ..., and optionally norm, scale0, ..., bias0, ...,
    residual and routes. With experts, y has a row for each (token, expert) pair.
    """

    columns: int
    # These three have an entry for each matrix.
    formats: tuple[Format, ...]
    tile_counts: tuple[int, ...]
    unpacked: tuple[bool, ...]  # whether its tiles are unpacked once for all tokens
    epsilon: float  # of the norm
    gate: GatedActivation | None
    num_experts: int = 0  # 0 for dense matrices
    top_k: int = 1
    x_per_pair: bool = False  # x has a row for each pair too, and not for each token

    outputs = ("y", "quantized_x", "expert_groups")

    @cached_property
    def microkernels(self) -> list[Microkernel]:
        microkernels = []
        for fmt, unpacked in zip(self.formats, self.unpacked, strict=True):
            as_int16 = unpacked and not fmt.codes
            int16_block = math.gcd(self.columns, _MAX_INT16_BLOCK) if as_int16 else 0
            microkernels.append(Microkernel(self.isa, fmt, unpacked, int16_block))
        return microkernels

    @cached_property
    def quantizer_offsets(self) -> dict[QuantizeActivations, int]:
        """Each form of the activations that a matrix needs, and its offset in a quantized row."""
        offsets = {}
        offset = 0
        for microkernel in self.microkernels:
            if microkernel.quantizer not in offsets:
                offsets[microkernel.quantizer] = offset
                offset += microkernel.quantizer.row_bytes(self.columns)
        return offsets

    @property
    def quantized_row_bytes(self) -> int:
        return sum(quantizer.row_bytes(self.columns) for quantizer in self.quantizer_offsets)

    @property
    def output_tiles(self) -> int:
        return self.tile_counts[0] if self.gate else sum(self.tile_counts)

    def requires(self) -> Iterable[jit.Unit]:
        unpackers = [kernel.unpacker for kernel in self.microkernels if kernel.unpacked]
        return (*super().requires(), *self.microkernels, *self.quantizer_offsets, *unpackers)

    def emit_body(self, fn: Function, buffers: Buffers) -> None:
        num_tokens = fn.load_int32(buffers["live"], 0)
        num_rows = num_tokens * self.top_k if self.x_per_pair else num_tokens
        self.parallel_for(
            buffers, self._quantize_row, num_rows, use_threads=num_rows > _MAX_ROWS_ON_ONE_THREAD
        )
        if self.num_experts:
            num_pairs = num_tokens * self.top_k
            routes = buffers["routes"]
            groups = ExpertGroups(buffers["expert_groups"], self.num_experts)
            num_groups = groups.sort(routes, num_pairs)
        else:
            num_groups = num_tokens.at_most(1)
        self.parallel_for(buffers, self._multiply_tile, num_groups * self.output_tiles)

    def _quantize_row(self, fn: Function, buffers: Buffers, row: Value) -> None:
        source = buffers["x"] + row * (F32_BYTES * self.columns)
        if "norm" in buffers:
            source = self._rms_norm(fn, buffers, source)
        for quantizer, offset in self.quantizer_offsets.items():
            target = buffers["quantized_x"] + row * self.quantized_row_bytes + offset
            fn.call(quantizer.symbol, source, target, self.columns)

    def _rms_norm(self, fn: Function, buffers: Buffers, source: Value) -> Value:
        """Returns the address of a normed copy of the row, on the stack."""
        floats = vector(F32, self.isa.lanes)
        row_bytes = F32_BYTES * self.columns
        vector_bytes = F32_BYTES * self.isa.lanes
        squares = fn.variable(floats)
        normed = fn.stack(row_bytes)
        weights = buffers["norm"]
        with fn.loop(row_bytes, step=vector_bytes) as offset:
            x = fn.load(source + offset, floats)
            squares.add(x * x)
        scale = 1.0 / (squares.get().sum() / self.columns + self.epsilon).apply("sqrt")
        with fn.loop(row_bytes, step=vector_bytes) as offset:
            x = fn.load(source + offset, floats)
            fn.store(normed + offset, x * scale * fn.load(weights + offset, floats))
        return normed

    def _multiply_tile(self, fn: Function, buffers: Buffers, task: Value) -> Value:
        return _TileTask(self, buffers, task).emit()


@dataclass(frozen=True)
class _WeightTile:
    """The tile of one matrix that a task may multiply."""

    matrix: int
    index: Value  # counted through all the experts
    is_in_range: Value  # false if the task's output features belong to another matrix
    address: Value  # of the weights as the microkernel takes them


class _TileTask:
    """Emits one task of the second loop. A *batch* is the rows of one call of the microkernel."""

    def __init__(self, matmul: Matmul, buffers: Buffers, task: Value) -> None:
        self._matmul = matmul
        self._buffers = buffers
        self._fn = fn = task.fn
        self._batch_size = matmul.microkernels[0].max_tokens
        self._output_tile = task % matmul.output_tiles
        self._groups = ExpertGroups(buffers["expert_groups"], matmul.num_experts)
        self._quantized_x = buffers["quantized_x"]
        # The task's rows run from `_start` to `_end`, in the order of the sorted pairs.
        if matmul.num_experts:
            self._expert, self._start, self._end = self._groups.load_group(
                task, tasks_per_group=matmul.output_tiles
            )
        else:
            self._expert = fn.integer(0)
            self._start = fn.integer(0)
            self._end = fn.load_int32(buffers["live"], 0)
        num_products = len(matmul.formats) if matmul.gate else 1
        self._products = [fn.stack(_OUTPUT_BYTES * self._batch_size) for _ in range(num_products)]
        self._token_addresses = fn.stack(I64_BYTES * self._batch_size)
        self._prefetch_hint = fn.variable(I64)

    def emit(self) -> Value:
        """Returns the weights' address, or 0 for an expert: the next step may route elsewhere."""
        fn = self._fn
        tiles = self._prepare_weights()
        with fn.loop(self._end, start=self._start, step=self._batch_size) as batch_start:
            count = (self._end - batch_start).at_most(self._batch_size)
            with fn.loop(count) as i:
                self._prefetch_output(self._output_offset(batch_start + i))
            for tile in tiles:
                with fn.when(tile.is_in_range):
                    self._multiply_batch(tile, batch_start, count)
            with fn.loop(count) as i:
                products = [product + i * _OUTPUT_BYTES for product in self._products]
                self._store_output(products, self._output_offset(batch_start + i))
        return self._prefetch_hint.get()

    def _prepare_weights(self) -> list[_WeightTile]:
        """Finds this task's tile in each matrix, and unpacks it if the microkernel wants that."""
        fn = self._fn
        matmul = self._matmul
        counts = matmul.tile_counts
        if matmul.gate:
            indices = [self._output_tile for _ in counts]
        else:  # the matrices' outputs lie side by side
            indices = [self._output_tile - sum(counts[:matrix]) for matrix in range(len(counts))]
        in_range = [(i >= 0) & (i < count) for i, count in zip(indices, counts, strict=True)]
        indices = [self._expert * count + i for i, count in zip(indices, counts, strict=True)]
        tiles = []
        for matrix, kernel in enumerate(matmul.microkernels):
            tile_bytes = matmul.columns // kernel.format.block * lanes(kernel.format).record_bytes
            packed = self._buffers[f"matrix{matrix}"] + indices[matrix] * tile_bytes
            num_blocks = matmul.columns // kernel.block
            address = fn.stack(num_blocks * kernel.record_bytes) if kernel.unpacked else packed
            with fn.when(in_range[matrix]):
                self._prefetch_hint.set(fn.integer(0) if matmul.num_experts else packed)
                if kernel.unpacked:
                    fn.call(kernel.unpacker.symbol, packed, num_blocks, address)
            tiles.append(_WeightTile(matrix, indices[matrix], in_range[matrix], address))
        return tiles

    def _multiply_batch(self, tile: _WeightTile, batch_start: Value, count: Value) -> None:
        fn = self._fn
        matmul = self._matmul
        kernel = matmul.microkernels[tile.matrix]
        form_offset = matmul.quantizer_offsets[kernel.quantizer]
        with fn.loop(self._batch_size) as i:  # a short batch repeats its last row
            pair = self._output_row(batch_start + i.at_most(count - 1))
            row = pair if matmul.x_per_pair else pair // matmul.top_k
            fn.store(
                self._token_addresses + I64_BYTES * i,
                self._quantized_x + row * matmul.quantized_row_bytes + form_offset,
            )
        out = self._products[tile.matrix if matmul.gate else 0]
        num_blocks = matmul.columns // kernel.block
        # The last of several batches reads its weights from cache, so it prefetches the next tile.
        is_last = (batch_start > self._start) & (batch_start + self._batch_size >= self._end)
        prefetch = is_last.select(fn.integer(num_blocks * kernel.record_bytes), PREFETCH_BYTES)
        arguments = (tile.address, num_blocks, self._token_addresses, count, out, prefetch)
        fn.call(kernel.symbol, *arguments)
        self._apply_scale_and_bias(tile, out, count)

    def _apply_scale_and_bias(self, tile: _WeightTile, products: Value, count: Value) -> None:
        fn = self._fn
        buffers = self._buffers
        scale = f"scale{tile.matrix}"
        bias = f"bias{tile.matrix}"
        if scale not in buffers and bias not in buffers:
            return
        with fn.loop(count * _OUTPUT_BYTES, step=_OUTPUT_BYTES) as offset:
            y = fn.load(products + offset, _OUTPUT_VECTOR)
            if scale in buffers:  # there is one for each expert
                tiles_per_expert = self._matmul.tile_counts[tile.matrix]
                y *= fn.load(buffers[scale] + tile.index // tiles_per_expert * F32_BYTES, F32)
            if bias in buffers:
                y += fn.load(buffers[bias] + tile.index * _OUTPUT_BYTES, _OUTPUT_VECTOR)
            fn.store(products + offset, y)

    def _output_row(self, index: Value) -> Value:
        return self._groups.load_pair(index) if self._matmul.num_experts else index

    def _output_offset(self, index: Value) -> Value:
        """Where this task's results for one of its rows lie in y, and in the residual, in bytes."""
        row = self._output_row(index)
        return (row * self._matmul.output_tiles + self._output_tile) * _OUTPUT_BYTES

    def _prefetch_output(self, offset: Value) -> None:
        for line in range(0, _OUTPUT_BYTES, LINE_BYTES):
            self._fn.prefetch(self._buffers["y"] + offset + line, write=True)
            if "residual" in self._buffers:
                self._fn.prefetch(self._buffers["residual"] + offset + line)

    def _store_output(self, products: list[Value], offset: Value) -> None:
        fn = self._fn
        values = [fn.load(product, _OUTPUT_VECTOR) for product in products]
        y = values[0]
        if self._matmul.gate:
            y = self._matmul.gate.combine(values, Value.exp, Value.at_least, Value.at_most)
        if "residual" in self._buffers:
            y += fn.load(self._buffers["residual"] + offset, _OUTPUT_VECTOR)
        fn.store(self._buffers["y"] + offset, y)
