"""Translates llama.cpp's flags for threads, GPU offloading and GPU splits into recipe keys."""

import re
from typing import Any

from llmdeploy.deploy.llama_command import Argument, LlamaCommand
from llmdeploy.errors import InputError

Json = dict[str, Any]
_EXPERT_TENSORS = r"\.ffn_(up|down|gate|gate_up)_exps"
_DENSE_FFN_TENSORS = r"\.ffn_(up|down|gate)\."
_PROJECTOR_TENSORS = r"^(v|mm)\."
# A comma inside a regex's {1,2} does not separate two overrides.
_OVERRIDE_SEPARATOR = re.compile(r"[;,](?![\d,]*\})")
_ALL_LAYERS = 99  # People give -ngl this, or more, when they mean all layers.


def profile(command: LlamaCommand) -> Json | str | None:
    """Returns the recipe's `profile`, which carries the thread counts."""
    decode_threads = max(command.number("threads") or 0, 0)
    prefill_threads = max(command.number("threads_batch") or 0, 0)
    cores = max(prefill_threads, decode_threads)
    if not cores:
        return "cpu" if _is_cpu_only(command) else None
    host = {"cores": cores}
    if 0 < decode_threads < prefill_threads:
        host["decode_threads"] = decode_threads
    return {"extends": "cpu" if _is_cpu_only(command) else "auto", "host": host}


def gpu_layers(command: LlamaCommand) -> int | None:
    """Returns the recipe's `gpu_layers`. Like -ngl, it counts back from the last layer."""
    if not command.has("gpu_layers") or _is_cpu_only(command):
        return None
    if command.value("gpu_layers") not in ("all", "auto"):
        count = command.number("gpu_layers") or 0
        if 0 < count < _ALL_LAYERS:
            return count - 1  # llama.cpp counts the output matrix as a layer.
    command.add_comment(command.flag("gpu_layers"), "the planner puts all that fits on the GPU")
    return None


def placement_rules(command: LlamaCommand) -> list[Json]:
    """Returns the recipe's `placement`. It keeps the order, as the first match wins in both."""
    has_projector = command.value("mmproj") and not command.has("no_mmproj")
    rules: list[Json] = []
    for argument in command.arguments:
        if argument.option == "override_tensor":
            rules += _override_tensor_rules(argument)
        elif argument.option == "cpu_moe":
            rules.append({"regex": _EXPERT_TENSORS, "to": "cpu"})
        elif argument.option in ("n_cpu_moe", "n_cpu_ffn"):
            if num_layers := command.number(argument.option):
                regex = _EXPERT_TENSORS if argument.option == "n_cpu_moe" else _DENSE_FFN_TENSORS
                rules.append({"regex": regex, "layers": f"0-{num_layers - 1}", "to": "cpu"})
        elif argument.option == "no_mmproj_offload" and has_projector:
            rules.insert(0, {"regex": _PROJECTOR_TENSORS, "to": "cpu"})
        elif argument.option == "no_mmproj_offload":
            comment = "a projector is used only if model.projector names it"
            command.add_comment(argument.flag, comment)
    if _is_cpu_only(command):
        return []
    return [rule for index, rule in enumerate(rules) if rule not in rules[:index]]


def _override_tensor_rules(argument: Argument) -> list[Json]:
    rules = []
    for override in _OVERRIDE_SEPARATOR.split(argument.value):
        if not override:
            continue
        regex, equals_sign, device = override.rpartition("=")
        if not equals_sign:
            raise InputError(f"{argument.flag} needs PATTERN=DEVICE")
        is_cpu = re.fullmatch(r"cpu\w*|\w+_host", device.strip(), re.IGNORECASE)
        rules.append({"regex": regex, "to": "cpu" if is_cpu else f"gpu:{_gpu_index(device)}"})
    return rules


def split_and_shares(command: LlamaCommand) -> Json:
    """Returns the recipe's `split` and `shares`, from -sm, -ts, -dev and -mg."""
    mode = command.value("split_mode")
    if mode not in (None, "none", "layer", "row", "tensor"):
        raise InputError(f"{command.flag('split_mode')} is none, layer, row or tensor")
    if _is_cpu_only(command):
        return {}
    ratios = _split_ratios(command)
    gpus = _listed_gpus(command) or list(range(len(ratios)))
    if mode in ("row", "tensor"):
        if gpus:
            command.add_comment("-ts, -dev", "a tensor split is even, over all the profile's GPUs")
        return {"split": "tensor"}
    if mode == "none":
        # -mg is a position among the listed devices, if there are that many.
        main_gpu = command.number("main_gpu") or 0
        gpus = gpus[main_gpu : main_gpu + 1] or [main_gpu]
        ratios = []
    # -ts follows the order of -dev, and `shares` follows the GPUs' own numbers.
    ratio_by_gpu = dict(zip(gpus, ratios or [1.0] * len(gpus), strict=False))
    num_gpus = max(ratio_by_gpu, default=-1) + 1
    shares = [ratio_by_gpu.get(gpu, 0.0) for gpu in range(num_gpus)]
    if mode == "layer" and not shares:
        command.add_comment(command.flag("split_mode"), "the planner splits where that helps")
    used_shares = [share for share in shares if share > 0]
    return {
        "split": "layer" if len(used_shares) > 1 else None,
        "shares": [int(share) if share.is_integer() else share for share in shares],
    }


def _split_ratios(command: LlamaCommand) -> list[float]:
    parts = re.split(r"[,/;]+", command.value("tensor_split") or "")
    try:
        return [float(part) for part in parts if part]
    except ValueError:
        raise InputError(f"{command.flag('tensor_split')} needs numbers") from None


def _listed_gpus(command: LlamaCommand) -> list[int]:
    devices = command.value("device")
    if not devices or devices == "auto":
        return []
    return [_gpu_index(device) for device in re.split(r"[,/]", devices)]


def _gpu_index(device: str) -> int:
    """Returns 1 for "CUDA1", "ROCm1" or "Vulkan1"."""
    match = re.fullmatch(r"[A-Za-z]+(\d{1,3})", device.strip())
    if not match:
        raise InputError(f"the device {device:.20} is not known; expected one such as CUDA0")
    return int(match[1])


def _is_cpu_only(command: LlamaCommand) -> bool:
    return command.value("gpu_layers") == "0" or (command.value("device") or "").lower() == "none"
