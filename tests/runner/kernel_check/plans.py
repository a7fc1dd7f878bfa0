"""Plans for the Pallas kernels in the emulator, and their calls."""

import llmdeploy
from llmdeploy.tune.command import count_calls


def emulated_plan(path, *settings):
    recipe = {"model": {"source": path}, "profile": "emulated", "kernels": "pallas"}
    return llmdeploy.plan(recipe | {"serving": {"context": 256, "parallel": 2}}, settings)


def first_call(plan, operation, tokens):
    return next(call for call in count_calls(plan, [tokens]) if call.operation == operation)
