"""Compiles for a card that this machine lacks, and prints a JSON line for each program.

python -m tests.kit.compile_for_card PROFILE [MODEL.gguf ...] [--tokens N ...] [--cards N]
    [--set KEY=VALUE ...] [--only REGEX]

With models it compiles their whole steps; without, each route of each weight type and head size,
under names such as "Q4_K int8".
"""

import argparse
import json
import math
import re
import tempfile
from functools import partial
from itertools import pairwise
from pathlib import Path

import jax
import jax.numpy as jnp

import llmdeploy
from llmdeploy.runner.image_encoder import load_projector, lowered_blocks
from llmdeploy.runner.model_runner import stage_step
from llmdeploy.runner.sites import Devices, Sites
from llmdeploy.spec.loading import load_profile
from llmdeploy.spec.machine import instruction_sets
from pallas_kernels.activation import GatedActivation
from pallas_kernels.formats import FORMATS
from pallas_kernels.fragments import fragments
from pallas_kernels.heads import CACHE_TYPES, Heads
from pallas_kernels.layout import packed_shape
from pallas_kernels.matrix import Matrix
from pallas_kernels.mosaic.ops import MosaicOps
from pallas_kernels.operands import AttentionMetadata, KVCache, Linear, RMSNorm
from pallas_kernels.tiles import key_for, routes
from tests.kit.absent_gpu import AbsentGpu

HEADS = {
    "q4_0": Heads(32, 8, 128, 0.1, 128, True),
    "f32": Heads(8, 2, 64, 0.1, 64, False, sliding_window=128),
    "f16": Heads(16, 2, 512, 0.1, 128, False),
    "bf16": Heads(24, 4, 256, 0.1, 64, False),
    "q8_0": Heads(128, 1, 576, 0.1, 64, True, latent_dim=512),
}


def launches_of(text):
    """Those outside loops and branches."""
    return re.findall(r".* (?:fusion|custom-call|copy|sort)\(.*", text.partition("\nENTRY")[2])


def gemm_types(text):
    """The types of the two operands and of the result, for each call of cuBLAS."""
    types = dict(re.findall(r"(%\S+) = \(?(\w+)\[", text))
    calls = re.findall(r'(%\S+) = .* custom-call\((%[^,]+), (%[^,)]+).*target="__cublas', text)
    return [[types[left], types[right], types[result]] for result, left, right in calls]


def whole_step(card, plan, shape):
    """Sums over the stages that run on a card."""
    # An absent card forgets that memory is pinned, so CPU devices stand in until the lowering.
    pinned = any(tensor.pinned for tensor in plan.tensors.values())
    gpus = jax.devices()[1:] if pinned else card.devices
    sites = Sites(plan, Devices(jax.devices()[0], gpus))
    total = {"cubins": [], "warnings": [], "top_level": [], "launches": [], "sizes": [], "text": ""}
    for place, traced in stage_step(sites, shape).traced.values():
        if place.device_set <= set(gpus):
            lowered = traced.lower(lowering_platforms=("cuda",))
            options = sites.ops("gpu:0").compiler_options
            lowered = card.retargeted(lowered, options) if pinned else lowered
            with tempfile.TemporaryDirectory() as dumps:
                compiled, report = card.compile(
                    lowered, xla_dump_to=dumps, xla_dump_hlo_as_text=True
                )
                (thunks,) = Path(dumps).glob("*thunk_sequence_after*.txt")
                report["top_level"] = re.findall(r"^\d+: (\w+)", thunks.read_text(), re.MULTILINE)
            text = compiled.as_text()
            launches = launches_of(text)
            report |= {"launches": launches, "sizes": [compiled.memory_analysis()], "text": text}
            total = {key: total[key] + report[key] for key in total}
    sizes, launches, text = (total.pop(key) for key in ("sizes", "launches", "text"))
    copies = re.findall(r"= \(?\w+\[([\d,]+)\][^=]*S\(5\)[^=]* copy(?:-start)?\(", text)
    return total | {
        "launches": len(launches),
        "launches_per_layer": _most_between_attentions(launches),
        "temporary_bytes": max(
            s.temp_size_in_bytes + s.output_size_in_bytes - s.alias_size_in_bytes for s in sizes
        ),
        "updated_in_place": sum(s.alias_size_in_bytes for s in sizes),
        "pinned_bytes": sum(s.host_argument_size_in_bytes for s in sizes),
        "copied_from_host": [4 * math.prod(map(int, shape.split(","))) for shape in copies],
        "gemms": gemm_types(text),
        "collectives": len(re.findall(r" all-reduce(?:-start)?\(", text)),
        "planned": plan.memory["gpu:0"].model_dump(),
    }


def _most_between_attentions(launches):
    numbers = [i for i, launch in enumerate(launches) if "/attention/" in launch]
    return max((b - a for a, b in pairwise(numbers)), default=None)


def projector_blocks(card, projector):
    weights = jax.tree.map(lambda x: card.spec(x.shape, x.dtype), load_projector(projector))
    cache = KVCache(projector.cache_type, card.spec(*projector.cache_shape))
    for (name, _), lowered in lowered_blocks(projector, weights, cache):
        yield {"name": name, "tokens": projector.chunk} | card.compile(lowered)[1]


def single_kernels(card, gpu, tokens, wanted):
    """The routes of each weight type and head size whose names match."""
    floats, integers = partial(card.spec, dtype=jnp.float32), partial(card.spec, dtype=jnp.int32)
    shape, live = (4096, 4096), integers((2,))

    def each_route(kind):
        key = key_for(gpu.architecture, kind, tokens)
        for route, tile in routes(key).items():
            if re.search(wanted, name := f"{kind} {route}"):
                yield name, MosaicOps(gpu.architecture, gpu.processors, ((key, tile),))

    for fmt in FORMATS.values():
        layout = fragments(fmt)
        linear = Linear(Matrix(integers(packed_shape(layout, shape)), layout, shape))
        for name, ops in each_route(fmt.name):
            gated, norm = (
                jax.jit(partial(ops.project, gate=GatedActivation())),
                RMSNorm(floats((4096,)), 1e-5),
            )
            yield name, gated.lower(floats((tokens, 4096)), [linear] * 2, live, norm=norm)
    for cache_type, heads in HEADS.items():
        for name, ops in each_route(f"attention-{heads.head_dim}"):
            kind, size = CACHE_TYPES[cache_type], ops.tile_tokens(heads, tokens, 1)
            shapes = heads.page_shapes(kind).items()
            cache = KVCache(kind, **{k: card.spec((512, *s), dtype) for k, (s, dtype) in shapes})
            tables = integers((1 + tokens // size, 4)), integers((1, 512)), integers((tokens,))
            rotation = [floats((tokens, heads.head_dim))] * 2
            at = AttentionMetadata(live, *tables, *rotation, size, starts=integers((1,)))
            qkv = floats(
                (tokens, (heads.num_heads + heads.planes * heads.num_kv_heads) * heads.head_dim)
            )
            attend = jax.jit(ops.attend, static_argnums=2)
            yield name, attend.lower(qkv, cache, heads, at, None, None)


def reports(args):
    gpu = load_profile(args.profile)[0].gpu
    card = AbsentGpu(gpu.architecture, args.cards, gpu.processors, gpu.bandwidth.value)
    own_processor = f"profile.host.instruction_set={instruction_sets()[0]}"  # for `cpu` stages
    for model in args.models:
        plan = llmdeploy.plan(
            {"model": {"source": model}, "profile": args.profile},
            [f"profile.gpus.0.count={args.cards}", own_processor, *args.set],
        )
        if plan.projector:
            yield from projector_blocks(card, plan.projector)
        for shape in plan.capacity.steps:
            if not args.tokens or shape.tokens in args.tokens:
                yield {"name": Path(model).stem, "tokens": shape.tokens} | whole_step(
                    card, plan, shape
                )
    for tokens in () if args.models else args.tokens or (1, 2048):
        for name, lowered in single_kernels(card, gpu, tokens, args.only):
            yield {"name": name, "tokens": tokens} | card.compile(lowered)[1]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("profile")
    parser.add_argument("models", nargs="*")
    parser.add_argument("--tokens", type=int, nargs="*")
    parser.add_argument("--only", default="")
    parser.add_argument("--cards", type=int, default=1)
    parser.add_argument("--set", nargs="*", default=[])
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    for report in reports(parser.parse_args()):
        print(json.dumps(report), flush=True)
