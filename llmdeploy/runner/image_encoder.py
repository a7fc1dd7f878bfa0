"""Runs a vision encoder, in pieces that are short enough to fit between a model's steps."""

from collections.abc import Generator
from concurrent.futures import Executor
from typing import Any

import jax
import numpy as np

from llmdeploy.images.loading import PromptImage
from llmdeploy.images.patches import cut_into_patches
from llmdeploy.layers.scope import Weights
from llmdeploy.layers.vision_attention import PatchChunk
from llmdeploy.plans.model_plan import ProjectorPlan
from llmdeploy.runner.encoder_steps import deepstack_weights, split_by_layer, trace_encoder_steps
from llmdeploy.runner.kernels import ops_for
from llmdeploy.runner.loader import allocate_state, load_weights
from llmdeploy.runner.sites import Devices, Sites

# It yields after each piece of work, and returns the embeddings: [tokens, image_embed_dim].
Encoding = Generator[None, None, np.ndarray]


class ImageEncoder:
    def __init__(self, plan: ProjectorPlan, devices: Devices, pool: Executor) -> None:
        """Loads the weights, and starts compiling in `pool`. It can run once `jobs` are done."""
        self.plan = plan
        sites = Sites(plan, devices)
        (self.device,) = sites.devices(plan.site)
        traced = trace_encoder_steps(plan, ops_for(plan.kernels), sites.sharding(plan.site))
        self._compiled = {key: pool.submit(step.lower().compile) for key, step in traced}
        self.jobs = list(self._compiled.values())
        stored = plan.source.folder(), plan.source.header()
        self.weights = load_weights(sites, stored, label="Loading the projector")
        (self.cache,) = allocate_state(sites)
        self._outside_layers, self._layers = split_by_layer(plan, self.weights)
        self._deepstack = deepstack_weights(plan, self.weights)

    def encode(self, image: PromptImage) -> Encoding:
        """Only one encoding may be under way, since all use the same KV cache."""
        pixels, grid_positions = cut_into_patches(image, self.plan.model)
        table_rows, table_weights = self.plan.model.embedding.position_lookup(grid_positions)
        chunks = self._chunks(grid_positions)
        lookups = zip(self._split(table_rows), self._split(table_weights), strict=True)

        xs = []
        for chunk, chunk_pixels, lookup in zip(chunks, self._split(pixels), lookups, strict=True):
            xs.append(self._run("embed", self._outside_layers, chunk, chunk_pixels, lookup))
            yield
        deepstack_features = []
        for layer, weights in enumerate(self._layers):
            qkvs = []
            for chunk, x in zip(chunks, xs, strict=True):
                qkv, self.cache = self._run("write_cache", weights, chunk, x, self.cache)
                qkvs.append(qkv)
                yield
            for i, chunk in enumerate(chunks):
                chunk = chunk._replace(qkv=qkvs.pop(0))  # popped, so that it is freed after use
                xs[i], self.cache = self._run("layer", weights, chunk, xs[i], self.cache)
                yield
            if merger := self._deepstack.get(layer):
                deepstack_features.append(
                    (yield from self._merge("merge_deepstack", merger, chunks, xs))
                )
        embeddings = yield from self._merge("merge", self._outside_layers, chunks, xs)
        return np.hstack([embeddings, *deepstack_features])[: image.columns * image.rows]

    def _merge(
        self, name: str, weights: Weights, chunks: list[PatchChunk], xs: list[jax.Array]
    ) -> Encoding:
        merged = []
        for chunk, x in zip(chunks, xs, strict=True):
            merged.append(np.asarray(self._run(name, weights, chunk, x)))
            yield
        return np.concatenate(merged)

    def _chunks(self, grid_positions: np.ndarray) -> list[PatchChunk]:
        total = len(grid_positions)
        size = self.plan.chunk_patches
        chunks = []
        for i, positions in enumerate(self._split(grid_positions)):
            span = np.array([i * size, min(size, total - i * size), total], np.int32)
            chunks.append(PatchChunk(span, positions))
        return chunks

    def _split(self, by_patch: np.ndarray) -> list[np.ndarray]:
        """Into chunks, the last of them padded with zeros."""
        size = self.plan.chunk_patches
        padding = [(0, -len(by_patch) % size)] + [(0, 0)] * (by_patch.ndim - 1)
        padded = np.pad(by_patch, padding)
        return np.split(padded, len(padded) // size)

    def _run(self, name: str, weights: Weights, *arguments: Any) -> Any:
        compiled = self._compiled[name, jax.tree.structure(weights)].result()
        return jax.block_until_ready(compiled(weights, *arguments))
