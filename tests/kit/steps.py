"""Runs a model's step directly. It compiles one shape, where loading a model compiles several."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from llmdeploy.plans.capacity import StepShape
from llmdeploy.quantize.convert import prepare_gguf
from llmdeploy.runner.array_specs import state_specs
from llmdeploy.runner.batch import SequenceChunk, pack
from llmdeploy.runner.kernels import ops_for
from llmdeploy.runner.loader import load_weights
from llmdeploy.runner.sites import Devices, Sites
from llmdeploy.runner.step import step


def step_outputs(plan, tokens, chunk_tokens=64, ops=None, logit_rows=None):
    """The rows that the steps give for one sequence, which is cut into chunks.

    These are every token's logits, or with `logit_rows` those of the last few of each chunk.
    """
    ops = ops or ops_for(plan.kernels)
    shape = StepShape(tokens=chunk_tokens, sequences=1, logit_rows=logit_rows or chunk_tokens)
    sites = Sites(plan, Devices(jax.devices("cpu")[0], jax.devices()))
    weights = load_weights(sites, prepare_gguf(plan))
    state = jax.tree.map(jnp.zeros_like, state_specs(plan))
    options = {} if plan.kernels.on_gpu else ops.compiler_options
    run = jax.jit(partial(step, plan, lambda site: ops, shape), compiler_options=options)
    pages = range(plan.capacity.pages_per_sequence)
    outputs = []
    for start in range(0, len(tokens), chunk_tokens):
        part = tokens[start : start + chunk_tokens]
        rows = min(len(part), shape.logit_rows)
        chunk = SequenceChunk(
            tokens=part, start_position=start, slot=0, pages=pages, logit_rows=rows
        )
        packed = pack([chunk], shape, len(pages))
        result, state = run(weights, state, packed, np.zeros(1, np.int32))
        outputs.append(result[:rows])
    return np.concatenate(outputs)
