"""The smaller networks that run beside a model."""

from __future__ import annotations

from collections.abc import Callable

from llmdeploy.checkpoint.header import Header
from llmdeploy.errors import RecipeError
from llmdeploy.planner.memory import Limits
from llmdeploy.planner.placement import Placer, Tensors
from llmdeploy.plans.plan import Capacity, ModelPlan

_PADDING_TOKENS = 1024  # by which two files of one tokenizer may differ


def drafter_for(
    blank: ModelPlan, header: Header, target: Header
) -> Callable[[Capacity], ModelPlan]:
    """The draft model for each capacity of its target: whole, on the first device."""
    own, theirs = (h.metadata.get("tokenizer.ggml.tokens", []) for h in (header, target))
    differing = abs(len(own) - len(theirs)) + sum(a != b for a, b in zip(own, theirs, strict=False))
    if differing > min(_PADDING_TOKENS, len(theirs) // 100):
        problem = f"its vocabulary differs from the model's in {differing:,} tokens"
        raise RecipeError(("serving", "speculative", "source"), problem)
    tensors = Tensors(blank, header.tensors, {})

    def network(capacity: Capacity) -> ModelPlan:
        steps = tuple(
            step.model_copy(update={"logit_rows": step.sequences, "image_embed_dim": 0})
            for step in capacity.steps
        )
        own = capacity.model_copy(update={"steps": steps, "prefix_cache": False})
        placer = Placer(tensors, blank.model_copy(update={"capacity": own}), (), (), Limits())
        return next(placer.candidates()).network

    return network
