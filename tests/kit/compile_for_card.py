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
from unittest.mock import Mock

import jax
import jax.numpy as jnp

import llmdeploy
from llmdeploy.runner.cache_copier import CacheCopier
from llmdeploy.runner.encoder_steps import trace_encoder_steps
from llmdeploy.runner.kernels import ops_for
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
from pallas_kernels.tiles import routes, tile_key
from tests.kit.absent_gpu import AbsentGpu

# Each type of KV cache is compiled with another kind of attention.
HEADS_BY_CACHE_TYPE = {
    "q4_0": Heads(32, 8, 128, 0.1, 128, True),
    "f32": Heads(8, 2, 64, 0.1, 64, False, sliding_window=128),
    "f16": Heads(16, 2, 512, 0.1, 128, False),
    "bf16": Heads(24, 4, 256, 0.1, 64, False),
    "q8_0": Heads(128, 1, 576, 0.1, 64, True, latent_dim=512),
}
_HIDDEN_SIZE = 4096
_NUM_PAGES = 512


def kernel_launches(hlo):
    """Returns the lines of optimized HLO that launch a kernel, outside loops and branches."""
    return re.findall(r".* (?:fusion|custom-call|copy|sort)\(.*", hlo.partition("\nENTRY")[2])


def gemm_types(hlo):
    """Returns the types of the two operands and of the result, for each call of cuBLAS."""
    types = dict(re.findall(r"(%\S+) = \(?(\w+)\[", hlo))
    calls = re.findall(r'(%\S+) = .* custom-call\((%[^,]+), (%[^,)]+).*target="__cublas', hlo)
    return [[types[left], types[right], types[result]] for result, left, right in calls]


def sites_on(card, plan):
    """An absent card forgets that memory is pinned, so such a plan gets CPU devices as its GPUs."""
    cpu, *stand_ins = jax.devices()
    has_pinned = any(tensor.pinned for tensor in plan.tensors.values())
    return Sites(plan, Devices(cpu, stand_ins if has_pinned else card.devices))


def lower_gpu_stages(card, sites, staged):
    """Yields each stage that runs on a GPU, ready to be compiled for the card."""
    has_stand_ins = sites.all_devices.gpus != card.devices
    for sharding, traced in staged.traced.values():
        if sites.all_devices.cpu not in sharding.device_set:
            lowered = traced.lower(lowering_platforms=("cuda",))
            if has_stand_ins:
                lowered = card.retargeted(lowered, sites.ops("gpu:0").compiler_options)
            yield lowered


def step_report(card, plan, shape):
    """Compiles a whole step, and reports on all its GPU stages together."""
    sites = sites_on(card, plan)
    report = {"cubins": [], "warnings": [], "top_level": []}
    launches = []
    sizes = []
    hlo = ""
    for lowered in lower_gpu_stages(card, sites, stage_step(sites, shape)):
        with tempfile.TemporaryDirectory() as dumps:
            compiled, kernels = card.compile(lowered, xla_dump_to=dumps, xla_dump_hlo_as_text=True)
            (thunks,) = Path(dumps).glob("*thunk_sequence_after*.txt")
            report["top_level"] += re.findall(r"^\d+: (\w+)", thunks.read_text(), re.MULTILINE)
        report["cubins"] += kernels["cubins"]
        report["warnings"] += kernels["warnings"]
        stage_hlo = compiled.as_text()
        hlo += stage_hlo
        launches += kernel_launches(stage_hlo)
        sizes.append(compiled.memory_analysis())
    # S(5) is XLA's memory space for the host.
    host_copies = re.findall(r"= \(?\w+\[([\d,]+)\][^=]*S\(5\)[^=]* copy(?:-start)?\(", hlo)
    return report | {
        "launches": len(launches),
        "launches_per_layer": _max_launches_per_layer(launches),
        "temporary_bytes": max(
            size.temp_size_in_bytes + size.output_size_in_bytes - size.alias_size_in_bytes
            for size in sizes
        ),
        "updated_in_place": sum(size.alias_size_in_bytes for size in sizes),
        "pinned_bytes": sum(size.host_argument_size_in_bytes for size in sizes),
        "copied_from_host": [4 * math.prod(map(int, dims.split(","))) for dims in host_copies],
        "gemms": gemm_types(hlo),
        # XLA lists each twice: inside the command buffer, and as it was before.
        "collectives": len(set(re.findall(r"%(psum\.\d+)\S* = .* all-reduce(?:-start)?\(", hlo))),
        "planned": plan.memory["gpu:0"].model_dump(),
    }


def _max_launches_per_layer(launches):
    """Counts from one attention kernel to the next."""
    attentions = [index for index, launch in enumerate(launches) if "/attention/" in launch]
    return max((after - before for before, after in pairwise(attentions)), default=None)


def cache_copy_reports(card, plan):
    """Compiles the copies of pages, of state checkpoints, and to and from the host cache."""
    sites = sites_on(card, plan)
    for staged in CacheCopier(sites, pool=Mock()).functions:
        for lowered in lower_gpu_stages(card, sites, staged):
            compiled, _ = card.compile(lowered)
            size = compiled.memory_analysis()
            new_bytes = size.output_size_in_bytes - size.alias_size_in_bytes
            yield {
                "name": "cache copy",
                "launches": len(kernel_launches(compiled.as_text())),
                "temporary_bytes": size.temp_size_in_bytes + new_bytes,
                "planned": plan.memory["gpu:0"].model_dump(),
            }


def projector_reports(card, projector):
    place = card.spec((), jnp.int32).sharding
    for (name, _), traced in trace_encoder_steps(projector, ops_for(projector.kernels), place):
        yield {"name": name, "tokens": projector.chunk_patches} | card.compile(traced.lower())[1]


def lower_single_kernels(card, gpu, num_tokens, pattern):
    """Yields a name and a program for each route of each weight type and head size that matches."""

    def matching_routes(kind):
        key = tile_key(gpu.architecture, kind, num_tokens)
        for route, tile in routes(key).items():
            name = f"{kind} {route}"
            if re.search(pattern, name):
                yield name, MosaicOps(gpu.architecture, gpu.processors, ((key, tile),))

    for weight_format in FORMATS.values():
        for name, ops in matching_routes(weight_format.name):
            yield name, _lower_gated_projection(card, ops, weight_format, num_tokens)
    for cache_type, heads in HEADS_BY_CACHE_TYPE.items():
        for name, ops in matching_routes(f"attention-{heads.head_dim}"):
            yield name, _lower_attention(card, ops, heads, CACHE_TYPES[cache_type], num_tokens)


def _lower_gated_projection(card, ops, weight_format, num_tokens):
    layout = fragments(weight_format)
    shape = (_HIDDEN_SIZE, _HIDDEN_SIZE)
    linear = Linear(Matrix(card.spec(packed_shape(layout, shape), jnp.int32), layout, shape))
    x = card.spec((num_tokens, _HIDDEN_SIZE), jnp.float32)
    norm = RMSNorm(card.spec((_HIDDEN_SIZE,), jnp.float32), 1e-5)
    project = jax.jit(partial(ops.project, gate=GatedActivation()))
    return project.lower(x, [linear, linear], card.spec((2,), jnp.int32), norm=norm)


def _lower_attention(card, ops, heads, cache_type, num_tokens):
    floats = partial(card.spec, dtype=jnp.float32)
    integers = partial(card.spec, dtype=jnp.int32)
    pages = {
        name: card.spec((_NUM_PAGES, *shape), dtype)
        for name, (shape, dtype) in heads.page_shapes(cache_type).items()
    }
    tile_tokens = ops.tile_tokens(heads, num_tokens, 1)
    metadata = AttentionMetadata(
        live=integers((2,)),
        tiles=integers((1 + num_tokens // tile_tokens, 4)),
        page_table=integers((1, _NUM_PAGES)),
        slot_mapping=integers((num_tokens,)),
        cos=floats((num_tokens, heads.head_dim)),
        sin=floats((num_tokens, heads.head_dim)),
        tile_tokens=tile_tokens,
        starts=integers((1,)),
    )
    qkv_heads = heads.num_heads + heads.planes * heads.num_kv_heads
    qkv = floats((num_tokens, qkv_heads * heads.head_dim))
    attend = jax.jit(ops.attend, static_argnums=2)
    return attend.lower(qkv, KVCache(cache_type, **pages), heads, metadata, None, None)


def plan_for_cards(profile, model, num_cards, settings):
    """Stages on the CPU are planned for this machine's processor, so that they can be traced."""
    machine = [
        f"profile.gpus.0.count={num_cards}",
        f"profile.host.instruction_set={instruction_sets()[0]}",
    ]
    return llmdeploy.plan({"model": {"source": model}, "profile": profile}, [*machine, *settings])


def reports(args):
    gpu = load_profile(args.profile)[0].gpu
    card = AbsentGpu(
        gpu.architecture, args.cards, processors=gpu.processors, bandwidth=gpu.bandwidth.value
    )
    for model in args.models:
        plan = plan_for_cards(args.profile, model, args.cards, args.set)
        if args.cache_copies:
            yield from cache_copy_reports(card, plan)
            continue
        if plan.projector:
            yield from projector_reports(card, plan.projector)
        for shape in plan.capacity.steps:
            if not args.tokens or shape.tokens in args.tokens:
                title = {"name": Path(model).stem, "tokens": shape.tokens}
                yield title | step_report(card, plan, shape)
    if not args.models:
        for num_tokens in args.tokens or (1, 2048):
            for name, lowered in lower_single_kernels(card, gpu, num_tokens, args.only):
                yield {"name": name, "tokens": num_tokens} | card.compile(lowered)[1]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("profile")
    parser.add_argument("models", nargs="*")
    parser.add_argument("--tokens", type=int, nargs="*")
    parser.add_argument("--only", default="")
    parser.add_argument("--cache-copies", action="store_true", help="instead of the steps")
    parser.add_argument("--cards", type=int, default=1)
    parser.add_argument("--set", nargs="*", default=[])
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    for report in reports(parser.parse_args()):
        print(json.dumps(report), flush=True)
