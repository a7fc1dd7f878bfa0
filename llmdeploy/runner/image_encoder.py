"""Loads a projector, and encodes pictures in pieces short enough to fit between steps."""

from __future__ import annotations

from collections.abc import Generator, Iterator
from concurrent.futures import Executor
from typing import Any

import gguf
import jax
import jax.numpy as jnp
import numpy as np

from llmdeploy.arch.vision import is_vision_matrix
from llmdeploy.checkpoint.header import TensorInfo
from llmdeploy.checkpoint.tensor_data import TensorReader, to_floats
from llmdeploy.images.loading import PromptImage
from llmdeploy.images.patches import patches_of, position_mix
from llmdeploy.layers.scope import Weights, within
from llmdeploy.layers.vision import Blocks
from llmdeploy.ops.interface import Ops
from llmdeploy.plans.plan import CPU, PlacedTensor, ProjectorPlan
from llmdeploy.progress import stage
from llmdeploy.runner.kernels import ops_for
from llmdeploy.runner.loader import check_unchanged
from llmdeploy.runner.sites import Devices
from pallas_kernels.layout import packed_shape
from pallas_kernels.matrix import Matrix
from pallas_kernels.operands import KVCache

Encoding = Generator[None, None, np.ndarray]  # pauses after each piece; returns [tokens, width]


class ImageEncoder:
    def __init__(self, projector: ProjectorPlan, devices: Devices, pool: Executor) -> None:
        self.projector, self.device = (
            projector,
            devices.cpu if projector.site == CPU else devices.gpus[0],
        )
        with jax.default_device(self.device):
            self.weights = jax.device_put(load_projector(projector), self.device)
            shape, dtype = projector.cache_shape
            self.cache = KVCache(
                projector.cache_type, jax.device_put(jnp.zeros(shape, dtype), self.device)
            )
        self._ends, self._layers = _by_layer(projector, self.weights)
        lowered = lowered_blocks(projector, self.weights, self.cache)
        self._compiled = {key: pool.submit(block.compile) for key, block in lowered}
        self.jobs = list(self._compiled.values())

    def _run(self, name: str, weights: Any, *arguments: Any) -> Any:
        return jax.block_until_ready(
            self._compiled[name, jax.tree.structure(weights)].result()(weights, *arguments)
        )

    def encode(self, picture: PromptImage) -> Encoding:
        """One at a time, since they share the cache."""
        vision, chunk = self.projector.vision, self.projector.chunk
        pixels, places = patches_of(picture, vision)
        spans = [
            np.array([at, min(chunk, len(places) - at), len(places)], np.int32)
            for at in range(0, len(places), chunk)
        ]

        def chunks(array: np.ndarray) -> list[np.ndarray]:
            return np.split(
                np.pad(array, [(0, -len(array) % chunk)] + [(0, 0)] * (array.ndim - 1)), len(spans)
            )

        xs, placed = [], chunks(places)
        for span, *inputs in zip(
            spans, *map(chunks, (pixels, *position_mix(places, vision))), strict=True
        ):
            xs.append(self._run("embed", self._ends, span, *inputs))
            yield
        for layer in self._layers:
            held = []
            for span, x, own in zip(spans, xs, placed, strict=True):
                qkv, self.cache = self._run("prepare", layer, span, x, own, self.cache)
                held.append(qkv)
                yield
            for i, (span, own) in enumerate(zip(spans, placed, strict=True)):
                xs[i], self.cache = self._run(
                    "finish", layer, span, xs[i], own, self.cache, held.pop(0)
                )
                yield
        tokens = []
        for span, x in zip(spans, xs, strict=True):
            tokens.append(np.asarray(self._run("merge", self._ends, span, x)))
            yield
        return np.concatenate(tokens)[: picture.columns * picture.rows]


def _by_layer(projector: ProjectorPlan, weights: Weights) -> tuple[Weights, list[Weights]]:
    """Those of the encoder's two ends, and those of each layer."""
    prefixes = (f"v.blk.{i}." for i in range(projector.vision.layers))
    ends = {name: w for name, w in weights.items() if not name.startswith("v.blk.")}
    return ends, [within(weights, prefix) for prefix in prefixes]


def lowered_blocks(
    projector: ProjectorPlan, weights: Weights, cache: KVCache
) -> Iterator[tuple[tuple[str, Any], jax.stages.Lowered]]:
    traced = traced_blocks(projector, ops_for(projector.kernels), weights, cache)
    return ((key, block.lower()) for key, block in traced)


def traced_blocks(
    projector: ProjectorPlan, ops: Ops, weights: Weights, cache: KVCache
) -> Iterator[tuple[tuple[str, Any], Any]]:
    """Each block, once for each kind of layer. The arrays may be mere shapes."""
    chunk, vision, (ends, layers) = projector.chunk, projector.vision, _by_layer(projector, weights)
    blocks = Blocks(projector, ops)
    span, places, rows = (np.zeros(shape, np.int32) for shape in (3, (chunk, 2), (chunk, 4)))
    pixels = np.zeros((chunk, 3, vision.patch**2), np.uint8)
    x = np.zeros((chunk, vision.width), np.float32)
    qkv = np.zeros((chunk, 3 * vision.heads * projector.heads.head_dim), np.float32)
    for name, users, arguments in (
        ("embed", [ends], (pixels, rows, rows.astype(np.float32))),
        ("prepare", layers, (x, places, cache)),
        ("finish", layers, (x, places, cache, qkv)),
        ("merge", [ends], (x,)),
    ):
        jitted = jax.jit(
            getattr(blocks, name),
            donate_argnums=(4,) if users is layers else (),
            compiler_options=blocks.ops.compiler_options,
        )
        for tree, own in {jax.tree.structure(own): own for own in users}.items():
            yield (name, tree), jitted.trace(own, span, *arguments)


def projector_specs(projector: ProjectorPlan) -> dict[str, Any]:
    """What `load_projector` gives, as shapes."""

    def spec(name: str, tensor: PlacedTensor) -> Any:
        if not is_vision_matrix(name, tensor.shape):
            return jax.ShapeDtypeStruct(tensor.shape, jnp.float32)
        layout = projector.kernels.layout(tensor.type)
        shape = projector.matrix_shape(tensor.shape, tensor.type)
        words: Any = jax.ShapeDtypeStruct(packed_shape(layout, shape), jnp.int32)
        return Matrix(words, layout, shape)

    return {name: spec(name, tensor) for name, tensor in projector.tensors.items() if tensor.bytes}


def load_projector(projector: ProjectorPlan) -> dict[str, Any]:
    folder, header, weights = projector.source.folder(), projector.source.header(), dict[str, Any]()
    check_unchanged(
        {name: t.shape for name, t in projector.tensors.items()},
        {name: info.shape for name, info in header.tensors.items()},
        header,
    )
    loaded = {name: tensor for name, tensor in projector.tensors.items() if tensor.bytes}
    with (
        TensorReader(folder, header) as reader,
        stage("Loading the projector", len(loaded)) as advance,
    ):
        for name, tensor in loaded.items():
            raw = reader.rows(info := header.tensors[name], 0, info.rows)
            if is_vision_matrix(name, info.shape):
                weights[name] = _matrix(
                    projector, info, raw.reshape(info.shape[0], -1), tensor.type
                )
            else:
                weights[name] = to_floats(raw, info.type).reshape(info.shape)
            advance(1)
    return weights


def _matrix(projector: ProjectorPlan, info: TensorInfo, raw: np.ndarray, type_name: str) -> Matrix:
    shape = projector.matrix_shape(info.shape, type_name)
    if type_name != info.type:
        values = to_floats(raw, info.type)
        values = np.pad(values, ((0, 0), (0, shape[1] - values.shape[1])))
        raw = gguf.quantize(values, gguf.GGMLQuantizationType[type_name])
    return Matrix.from_gguf(projector.kernels.layout(type_name), raw, shape)
