"""For `llmdeploy import`: the flags of llama.cpp that change the model, as keys of `model`."""

import csv
from typing import Any

from llmdeploy.deploy.llama_command import LlamaCommand
from llmdeploy.errors import InputError


def adapters(command: LlamaCommand) -> list[dict[str, Any]]:
    """Each flag takes a comma-separated list, and may be repeated."""
    result: list[dict[str, Any]] = []
    for argument in command.arguments:
        if argument.option not in ("lora", "lora_scaled"):
            continue
        for item in next(csv.reader([argument.value])):
            if argument.option == "lora":
                result.append({"source": item})
                continue
            source, _, scale = item.rpartition(":")
            try:
                result.append({"source": source, "scale": float(scale)})
            except ValueError:
                raise InputError(f"{argument.flag} takes FILE:SCALE") from None
    return result


def rope(command: LlamaCommand) -> dict[str, Any]:
    """In llama.cpp, 0 stands for the model's own value."""
    factor: float | None = command.number("rope_scale", float)
    if inverse := command.number("rope_freq_scale", float):
        factor = round(1 / inverse, 6)
    return {
        "scaling": command.value("rope_scaling"),
        "factor": factor or None,
        "original_context": command.number("yarn_orig_ctx") or None,
        "base": command.number("rope_freq_base", float) or None,
    }


def pooling(command: LlamaCommand) -> str | None:
    if command.has("rerank"):
        return "rank"
    if command.has("embeddings") and not command.has("pooling"):
        comment = "a file that states its pooling embeds by itself; for another, set model.pooling"
        command.add_comment(command.flag("embeddings"), comment)
    return command.value("pooling")
