"""Where a projector may run, and what it takes there."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Mapping

from llmdeploy.arch.vision import (
    PATCHES,
    VisionConfig,
    describe_vision,
    is_vision_matrix,
    vision_shapes,
)
from llmdeploy.checkpoint.header import Header
from llmdeploy.checkpoint.source import Source, locate
from llmdeploy.errors import InputError, RecipeError
from llmdeploy.images.image_memory import RESERVED_BYTES
from llmdeploy.planner.memory import Usage
from llmdeploy.planner.weight_types import type_problem
from llmdeploy.plans.plan import CPU, GPU, HOST, ModelPlan, PlacedTensor, ProjectorPlan
from llmdeploy.spec.recipe import Recipe
from pallas_kernels.layout import packed_shape

_KEY = ("model", "projector")
_CHUNKS = {False: 576, True: 2304}  # patches, by whether on a GPU: whole pages and whole tokens


class Choices:
    def __init__(self, recipe: Recipe, blank: ModelPlan) -> None:
        named, model = recipe.model.projector or "", recipe.model
        inside = model.source.startswith("hf://") and not named.startswith(("hf://", "/"))
        try:
            self._source = (
                Source(blank.source.location, blank.source.commit, named)
                if inside
                else locate(named, None, None)
            )
            if not self._source.file or not named.lower().endswith(".gguf"):
                raise InputError("name a .gguf file")
            self._header: Header = self._source.header()
            self._vision: VisionConfig = describe_vision(
                self._header, blank.model, model.image_tokens
            )
        except InputError as error:
            raise RecipeError(_KEY, str(error)) from None
        self._blank, self._type = blank, recipe.quantization.projector
        self._cache_type = recipe.quantization.kv_cache
        needed, optional = vision_shapes(self._vision, blank.model.hidden_size)
        self.names = [name for name in self._header.tensors if name in needed or name in optional]

    def allowed(self, ruled: Mapping[str, str]) -> list[ProjectorPlan]:
        """It runs whole at one site, so a rule that catches any of it moves all."""
        places = {ruled[name].replace(GPU, "gpu") for name in self.names if name in ruled}
        if len(places) > 1 or places - {"gpu", CPU}:
            raise RecipeError(
                ("placement",),
                f"the projector runs whole on gpu:0 or cpu, not {' and '.join(sorted(places))}",
            )
        if self._blank.kernels.backend == CPU or places == {CPU}:
            return [self._at(CPU)]
        return [self._at(GPU)] if places else [self._at(GPU), self._at(CPU)]

    def _at(self, site: str) -> ProjectorPlan:
        kernels, tensors = self._blank.kernels_at(site), {}
        for name, info in self._header.tensors.items():
            kind, words = info.type, math.prod(info.shape)
            if problem := type_problem(kind, self._blank):
                raise RecipeError(_KEY, f"{name} is {kind}, {problem}")
            if is_vision_matrix(name, info.shape):
                kind = (
                    self._type
                    if self._type
                    and name not in PATCHES
                    and (info.shape[1] % 32 == 0 or "ffn_down" in name)
                    else kind
                )
                shape = ProjectorPlan.matrix_shape(info.shape, kind)
                if kernels.family == CPU and shape[1] % 16 and name in self.names:
                    raise RecipeError(
                        _KEY,
                        "the cpu kernels need its widths in multiples of 16; set `kernels: xla`",
                    )
                words = math.prod(packed_shape(kernels.layout(kind), shape))
            nbytes = {HOST if site == CPU else site: 4 * words} if name in self.names else {}
            tensors[name] = PlacedTensor(kind, info.shape, site, False, nbytes)
        # The setting that gives the model's cache float32's range does so for this one too.
        exact = kernels.family == "xla" or self._cache_type in ("f32", "bf16")
        return ProjectorPlan(
            source=self._source,
            vision=self._vision,
            site=site,
            kernels=kernels,
            chunk=_CHUNKS[kernels.on_gpu],
            exact=exact,
            tensors=tensors,
        )


def projector_usage(projector: ProjectorPlan, width: int, parallel: int) -> Usage:
    """At the largest image. `width` is the model's."""
    used: Usage = defaultdict(Counter)
    vision, (shape, _), pool = (
        projector.vision,
        projector.cache_shape,
        HOST if projector.site == CPU else projector.site,
    )
    qkv, patches = (
        3 * vision.heads * projector.heads.head_dim,
        -(-projector.patches // projector.chunk) * projector.chunk,
    )
    working = (
        projector.chunk * (2 * vision.hidden + 2 * qkv + width) * (4 if projector.exact else 1)
    )
    used[pool].update(
        weights=sum(sum(tensor.bytes.values()) for tensor in projector.tensors.values()),
        cache=math.prod(shape) * projector.cache_type.bits // 8,
        scratch=4 * (patches * (vision.width + qkv) + working),
    )
    used[HOST]["reserve"] += 4 * vision.max_image_tokens * width * (parallel + 1) + RESERVED_BYTES
    return used
