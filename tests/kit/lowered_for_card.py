"""Compiles a step for an absent card twice: as a worker lowers it, and as this process does.

python -m tests.kit.lowered_for_card PROFILE MODEL.gguf CARDS [KEY=VALUE ...]

It prints what the two optimized programs consist of, as a last line of JSON.
"""

import json
import re
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import jax

from llmdeploy.runner.lowering import load_lowered_step
from llmdeploy.runner.model_runner import trace_step
from tests.kit.absent_gpu import AbsentGpu
from tests.kit.compile_for_card import lower_gpu_stages, plan_for_cards, sites_on

_MEMORY_KINDS = ("temp", "alias", "output", "host_argument", "host_temp")


def summarize_programs(card, sites, schedule):
    """Counts the instructions by shape, memory space and kind, and lists each stage's memory."""
    instructions = Counter()
    memory = []
    new_kernels = 0
    for lowered in lower_gpu_stages(card, sites, sites.prepare(schedule)):
        compiled, report = card.compile(lowered)
        new_kernels += len(report["cubins"])
        for instruction in re.findall(r" = (.+? [a-z][\w-]+)\(", compiled.as_text()):
            # JAX passes a table as an argument, unless the function is exported.
            if not instruction.endswith((" parameter", " constant")):
                instructions[instruction] += 1
        sizes = compiled.memory_analysis()
        memory.append({kind: getattr(sizes, f"{kind}_size_in_bytes") for kind in _MEMORY_KINDS})
    return {"instructions": instructions, "memory": memory, "new_kernels": new_kernels}


def main(profile, model, num_cards, *settings):
    plan = plan_for_cards(profile, model, num_cards, settings)
    card = AbsentGpu(plan.kernels.target, int(num_cards))
    sites = sites_on(card, plan)
    shape = plan.capacity.steps[0]
    can_precompile = sites.all_devices.gpus == card.devices  # not for stand-in CPU devices
    with ThreadPoolExecutor(2) as pool:
        from_worker = load_lowered_step(sites, shape, pool if can_precompile else None)
    from_here = trace_step(sites, shape)
    summaries = {
        "worker": summarize_programs(card, sites, from_worker),
        "here": summarize_programs(card, sites, from_here),
    }
    print(json.dumps(summaries))


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    main(*sys.argv[1:])
