"""A systemd unit that runs a recipe or a saved plan."""

from __future__ import annotations

import getpass
import json
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from llmdeploy.credentials import redacted
from llmdeploy.deploy.records import label_of
from llmdeploy.errors import InputError
from llmdeploy.plans.plan import Plan, host_pool
from llmdeploy.serve.listening import DRAIN

# They decide which GPUs the plan means, and where its files are. None is a secret.
_INHERITED = (
    "CUDA_VISIBLE_DEVICES",
    "CUDA_DEVICE_ORDER",
    "HIP_VISIBLE_DEVICES",
    "ROCR_VISIBLE_DEVICES",
    "LLMDEPLOY_CACHE",
    "HF_HOME",
    "HF_HUB_CACHE",
    "HF_HUB_OFFLINE",
    "XDG_CACHE_HOME",
)


def memory_limit(plan: Plan, rank: int = 0) -> int:
    """In MiB, with room for quantizing and for buffered files."""
    return round(1.25 * plan.memory[host_pool(rank)].total / 2**20) + 512


def unit_settings(plan: Plan, settings: Sequence[str]) -> list[str]:
    """The `--set` values that give this plan again. Anyone can read a unit, so none is secret."""
    kept = list(settings)
    of_profile = [setting for setting in kept if re.match(r"\s*profile\s*[.=]", setting)]
    if any(redacted(setting) != setting for setting in of_profile):
        # Written out, the profile needs neither its repository nor the token.
        kept = [setting for setting in kept if setting not in of_profile]
        kept += ["profile=cpu", f"profile={json.dumps(plan.profile.as_data(), ensure_ascii=False)}"]
    for setting in kept:
        if redacted(setting) != setting:
            key = setting.partition("=")[0]
            raise InputError(f"--set {key} holds a password; give it in the recipe's file instead")
    # Within the unit's memory limit, an unstated context would come out smaller.
    return [*kept, f"serving.context={plan.capacity.context}"]


def unit(plan: Plan, arguments: Sequence[str], rank: int) -> str:
    """`arguments` are those of `apply`. The server reports its own start and health."""
    command = [
        sys.executable,
        "-m",
        "llmdeploy",
        "apply",
        *arguments,
        *["--rank", str(rank)] * bool(rank),
    ]
    if re.search(r"[\x00-\x1f\\]|\s$", folder := str(Path.cwd())):
        raise InputError("systemd cannot name this working folder; export from another")
    label = label_of(plan.name)
    needs_key = plan.serving.api_key_env and not rank
    inherited = [f"{name}={os.environ[name]}" for name in _INHERITED if name in os.environ]
    # Otherwise this user's deployments would be taken off the unit's own memory limit.
    own_state = f"LLMDEPLOY_STATE=%t/llmdeploy-{label}-{rank}"
    service = {
        "Type": "notify",
        "User": getpass.getuser(),
        "WorkingDirectory": folder.replace("%", "%%"),
        "Environment": " ".join([own_state, *map(_word, inherited)]),
        "EnvironmentFile": needs_key and f"/etc/llmdeploy/{label}.env",
        "ExecStart": " ".join(_word(word).replace("$", "$$") for word in command),
        "TimeoutStartSec": "infinity",  # the first start downloads
        "WatchdogSec": not rank and 120,
        "Restart": "always",
        "RestartSec": 5,
        # Not 3 as well: at boot, the GPU's driver may only be late.
        "RestartPreventExitStatus": InputError.status,
        "KillSignal": not rank and DRAIN.name,
        "SuccessExitStatus": f"143 {DRAIN.name}",  # the signal itself ends it while it loads
        "MemoryMax": f"{memory_limit(plan, rank)}M",
        "LimitMEMLOCK": plan.kernels.on_gpu and "infinity",
        "NoNewPrivileges": "yes",
    }
    sections: dict[str, dict] = {
        "Unit": {
            "Description": f"llmdeploy: {label}",
            "Wants": "network-online.target",
            "After": "network-online.target remote-fs.target",
        },
        "Service": service,
        "Install": {"WantedBy": "multi-user.target"},
    }
    return "\n".join(
        f"[{name}]\n" + "".join(f"{key}={value}\n" for key, value in keys.items() if value)
        for name, keys in sections.items()
    )


def _word(text: str) -> str:
    if re.fullmatch(r"[\w/.,:=+-]+", text, re.ASCII):
        return text
    escaped = re.sub(r'[\x00-\x1f\\"]', lambda match: f"\\x{ord(match[0]):02x}", text)
    return '"' + escaped.replace("%", "%%") + '"'
