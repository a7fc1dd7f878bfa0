"""Writes a systemd unit that runs a recipe or a saved plan. This is `export systemd`."""

import getpass
import json
import os
import re
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from llmdeploy.credentials import redact_credentials
from llmdeploy.deploy.labels import dns_label
from llmdeploy.errors import InputError
from llmdeploy.plans.plan import Plan
from llmdeploy.plans.sites import host_pool
from llmdeploy.serve.startup import DRAIN_SIGNAL

# These decide which GPUs the plan means, and where its files are. None of them is a secret.
_INHERITED_VARIABLES = (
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
# The memory limit leaves this much room beyond the plan, for quantizing and for the page cache.
_MEMORY_LIMIT_FACTOR = 1.25
_MEMORY_LIMIT_EXTRA_MIB = 512
_SIGTERM_EXIT_STATUS = 128 + signal.SIGTERM


def memory_limit_mib(plan: Plan, rank: int) -> int:
    """Returns the limit on host memory for a unit or a container that runs this rank."""
    planned_bytes = plan.memory[host_pool(rank)].total
    return round(_MEMORY_LIMIT_FACTOR * planned_bytes / 2**20) + _MEMORY_LIMIT_EXTRA_MIB


def settings_for_unit(plan: Plan, settings: Sequence[str]) -> list[str]:
    """Returns the `--set` values that give this plan again.

    Every user can read a unit, so none of them may hold a credential.
    """
    settings = list(settings)
    if any(_sets_profile(setting) and _has_credentials(setting) for setting in settings):
        # Once it is written out, the profile needs neither its repository nor the token.
        profile_json = json.dumps(plan.profile.as_data(), ensure_ascii=False)
        settings = [setting for setting in settings if not _sets_profile(setting)]
        # A map would be merged over the recipe's own profile, so a name replaces that first.
        settings += ["profile=cpu", f"profile={profile_json}"]
    for setting in settings:
        if _has_credentials(setting):
            key = setting.partition("=")[0]
            raise InputError(f"--set {key} holds a password; give it in the recipe's file instead")
    # Within the unit's memory limit, the planner would choose a smaller context if left to.
    return [*settings, f"serving.context={plan.capacity.context}"]


def _sets_profile(setting: str) -> bool:
    return re.match(r"\s*profile\s*[.=]", setting) is not None


def _has_credentials(setting: str) -> bool:
    return redact_credentials(setting) != setting


def render_unit(plan: Plan, apply_arguments: Sequence[str], rank: int) -> str:
    """Returns the text of a unit that runs `llmdeploy apply` with these arguments."""
    label = dns_label(plan.name)
    sections: dict[str, dict] = {
        "Unit": {
            "Description": f"llmdeploy: {label}",
            "Wants": "network-online.target",
            "After": "network-online.target remote-fs.target",
        },
        "Service": _service_section(plan, apply_arguments, rank=rank, label=label),
        "Install": {"WantedBy": "multi-user.target"},
    }
    paragraphs = []
    for section, options in sections.items():
        lines = [f"{key}={value}\n" for key, value in options.items() if value is not None]
        paragraphs.append(f"[{section}]\n{''.join(lines)}")
    return "\n".join(paragraphs)


def _service_section(
    plan: Plan, apply_arguments: Sequence[str], *, rank: int, label: str
) -> dict[str, str | int | None]:
    """Returns the options of [Service]. One whose value is None is left out of the unit."""
    serves_http = rank == 0
    command = [sys.executable, "-m", "llmdeploy", "apply", *apply_arguments]
    if rank:
        command += ["--rank", str(rank)]
    working_folder = str(Path.cwd())
    if re.search(r"[\x00-\x1f\\]|\s$", working_folder):
        raise InputError("systemd cannot name this working folder; export from another")
    # The unit has a state folder of its own. Otherwise the planner would subtract this user's
    # deployments from the unit's memory limit.
    variables = [f"LLMDEPLOY_STATE=%t/llmdeploy-{label}-{rank}"]
    for name in _INHERITED_VARIABLES:
        if name in os.environ:
            variables.append(_quote(f"{name}={os.environ[name]}"))
    needs_api_key = serves_http and plan.serving.api_key_env
    return {
        "Type": "notify",  # The server itself tells systemd when it is ready, and that it is alive.
        "User": getpass.getuser(),
        "WorkingDirectory": working_folder.replace("%", "%%"),
        "Environment": " ".join(variables),
        "EnvironmentFile": f"/etc/llmdeploy/{label}.env" if needs_api_key else None,
        "ExecStart": " ".join(_quote(word).replace("$", "$$") for word in command),
        "TimeoutStartSec": "infinity",  # The first start downloads the model.
        "WatchdogSec": 120 if serves_http else None,
        "Restart": "always",
        "RestartSec": 5,
        # A MachineError does restart the unit, since at boot the GPU's driver may only be late.
        "RestartPreventExitStatus": InputError.status,
        "KillSignal": DRAIN_SIGNAL.name if serves_http else None,
        # While the model loads, the drain signal has no handler yet, and so it ends the process.
        "SuccessExitStatus": f"{_SIGTERM_EXIT_STATUS} {DRAIN_SIGNAL.name}",
        "MemoryMax": f"{memory_limit_mib(plan, rank)}M",
        "LimitMEMLOCK": "infinity" if plan.kernels.on_gpu else None,
        "NoNewPrivileges": "yes",
    }


def _quote(text: str) -> str:
    """Quotes and escapes text so that systemd reads it as one word, with no % specifiers."""
    if re.fullmatch(r"[\w/.,:=+-]+", text, re.ASCII):
        return text
    escaped = re.sub(r'[\x00-\x1f\\"]', lambda match: f"\\x{ord(match[0]):02x}", text)
    return '"' + escaped.replace("%", "%%") + '"'
