"""A GGUF projector as data: a vision transformer, and how its output joins a prompt. No JAX."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from llmdeploy.arch.config import ModelConfig
from llmdeploy.checkpoint.header import Header
from llmdeploy.errors import InputError

POSITIONS, PATCHES = "v.position_embd.weight", ("v.patch_embd.weight", "v.patch_embd.weight.1")
Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class Family:
    architectures: tuple[str, ...]
    merge: int  # a token is a square of so many patches a side
    tokens: tuple[int, int]  # of an image: the fewest, and by default the most
    markers: tuple[str, str]
    rope_base: float
    bidirectional: bool  # an image's tokens see each other, in the model's sliding layers


QWEN, GEMMA = "qwen3vl_merger", "gemma4v"
FAMILIES = {
    QWEN: Family(
        ("qwen35", "qwen35moe"), 2, (8, 4096), ("<|vision_start|>", "<|vision_end|>"), 1e4, False
    ),
    GEMMA: Family(("gemma4",), 3, (70, 280), ("<|image>", "<image|>"), 100.0, True),
}


@dataclass(frozen=True)
class VisionConfig:
    kind: str
    layers: int
    width: int
    heads: int
    hidden: int
    patch: int
    epsilon: float
    mean: tuple[float, ...]
    deviation: tuple[float, ...]
    positions: int  # along one side of the table of learned positions
    max_image_tokens: int  # of an image

    @property
    def family(self) -> Family:
        return FAMILIES[self.kind]

    @property
    def side(self) -> int:
        """Of a token, in pixels."""
        return self.patch * self.family.merge

    def grid_for(self, width: int, height: int) -> tuple[int, int]:
        """Columns and rows of tokens: near the image's own size, within the limits."""
        most, sizes = self.max_image_tokens, (width / self.side, height / self.side)
        fewest, area = min(self.family.tokens[0], most), math.prod(sizes)
        grid = [
            max(1, round(size) if self.kind == QWEN else math.floor(size + 0.5)) for size in sizes
        ]
        if math.prod(grid) < fewest:
            grid = [math.ceil(size * math.sqrt(fewest / area)) for size in sizes]
        if math.prod(grid) > most:
            grid = [min(most, max(1, math.floor(size * math.sqrt(most / area)))) for size in sizes]
        return grid[0], grid[1]


def is_vision_matrix(name: str, shape: tuple[int, ...]) -> bool:
    return len(shape) > 1 and name != POSITIONS


def describe_vision(
    header: Header, model: ModelConfig, max_image_tokens: int | None
) -> VisionConfig:
    meta = header.metadata
    kind = meta.get("clip.vision.projector_type") or meta.get("clip.projector_type")
    if header.architecture != "clip":
        raise InputError(f"{header.name} is a {header.architecture} model, not a projector")
    if not isinstance(kind, str) or kind not in FAMILIES:
        raise InputError(
            f"{header.name} is of the type {kind}; llmdeploy runs {', '.join(FAMILIES)}"
        )
    if model.architecture not in (family := FAMILIES[kind]).architectures:
        raise InputError(
            f"{header.name} is for {family.architectures[0]} models, not {model.architecture}"
        )
    for key in ("clip.vision.spatial_merge_size", "clip.vision.projector.scale_factor"):
        if not np.array_equal(meta.get(key, family.merge), family.merge):
            raise InputError(f"{header.name}: {key} must be {family.merge}, not {meta[key]!r:.60}")
    try:
        vision = _read(header, kind, max_image_tokens or family.tokens[1])
    except (KeyError, TypeError, ValueError, IndexError) as error:
        raise InputError(f"{header.name} is damaged: {error} is missing or wrong") from None
    _check_tensors(header, vision, model.hidden_size)
    return vision


def _read(header: Header, kind: str, max_image_tokens: int) -> VisionConfig:
    def setting(key: str, size: int = 1) -> np.ndarray:
        value = np.array(header.metadata[f"clip.vision.{key}"], float).reshape(size)
        if (
            not (np.isfinite(value) & ((value > 0) | (key == "image_mean"))).all()
            or key == "block_count"
            and value > 1024
        ):
            raise ValueError(key)
        return value

    counts = (
        "block_count",
        "embedding_length",
        "attention.head_count",
        "feed_forward_length",
        "patch_size",
    )
    layers, width, heads, hidden, patch = (int(setting(key)[0]) for key in counts)
    if width % (4 * heads) or header.metadata.get("clip.use_silu"):
        raise ValueError("its head size or activation")
    rows, epsilon = (
        header.tensors[POSITIONS].shape[-2],
        float(setting("attention.layer_norm_epsilon")[0]),
    )
    mean, deviation = (tuple(setting(key, 3).tolist()) for key in ("image_mean", "image_std"))
    positions = math.isqrt(rows) if kind == QWEN else rows
    return VisionConfig(
        kind,
        layers,
        width,
        heads,
        hidden,
        patch,
        epsilon,
        mean,
        deviation,
        positions,
        max_image_tokens,
    )


def vision_shapes(vision: VisionConfig, output: int) -> tuple[Shapes, Shapes]:
    """The tensors that a projector must have, and those that it may."""
    width, hidden, kernel = (
        vision.width,
        vision.hidden,
        (vision.width, 3, vision.patch, vision.patch),
    )
    block: Shapes = {"ln1": (width,), "ln2": (width,), "attn_out": (width, width)}
    block |= {"ffn_up": (hidden, width), "ffn_down": (width, hidden)}
    if vision.kind == QWEN:
        block["attn_qkv"] = 3 * width, width
        ends = {"v.post_ln": (width,), "mm.0": (4 * width, 4 * width), "mm.2": (output, 4 * width)}
        rest = {POSITIONS: (vision.positions**2, width), PATCHES[1]: kernel}
    else:
        block |= {f"attn_{name}": (width, width) for name in "qkv"} | {"ffn_gate": (hidden, width)}
        block |= {f"attn_{name}_norm": (width // vision.heads,) for name in "qk"}
        block |= dict.fromkeys(("attn_post_norm", "ffn_post_norm"), (width,))
        ends, rest = (
            {"mm.input_projection": (output, width)},
            {POSITIONS: (2, vision.positions, width)},
        )
    stems = {
        f"v.blk.{i}.{name}": shape for i in range(vision.layers) for name, shape in block.items()
    }
    stems |= ends | {"v.patch_embd": kernel}
    weights = {f"{stem}.weight": shape for stem, shape in stems.items()} | rest
    if vision.kind == QWEN:
        return weights | {f"{stem}.bias": shape[:1] for stem, shape in stems.items()}, {}
    return weights, dict.fromkeys(("v.std_bias", "v.std_scale"), (width,))


def _check_tensors(header: Header, vision: VisionConfig, output: int) -> None:
    needed, optional = vision_shapes(vision, output)
    last = header.tensors.get("mm.2.weight") or header.tensors.get("mm.input_projection.weight")
    if last and last.shape[0] != output:
        raise InputError(
            f"{header.name} is for a model of width {last.shape[0]}, and this one's is {output}"
        )
    for name in needed | {
        name: () for name in header.tensors if not name.startswith(("a.", "mm.a."))
    }:
        found, expected = header.tensors.get(name), (needed | optional).get(name)
        if not found or not expected or found.shape != expected:
            problem = (
                "is missing"
                if not found
                else f"should have the shape {expected}"
                if expected
                else "is not supported"
            )
            raise InputError(f"{header.name}: the tensor {name} {problem}")
