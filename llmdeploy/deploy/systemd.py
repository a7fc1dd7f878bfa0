"""A systemd unit that runs a recipe or a saved plan."""

from __future__ import annotations

import getpass
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from llmdeploy.deploy.records import label_of
from llmdeploy.errors import InputError
from llmdeploy.planner.plan import Plan, host_pool


def memory_limit(plan: Plan, rank: int = 0) -> int:
    """In MiB, with room for quantizing and for buffered files."""
    return round(1.25 * plan.memory[host_pool(rank)].total / 2**20) + 512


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
    service = {
        "Type": "notify",
        "User": getpass.getuser(),
        "WorkingDirectory": folder.replace("%", "%%"),
        "EnvironmentFile": plan.serving.api_key_env and f"/etc/llmdeploy/{label_of(plan.name)}.env",
        "ExecStart": " ".join(map(_word, command)),
        "TimeoutStartSec": "infinity",  # the first start downloads
        "WatchdogSec": not rank and 120,
        "Restart": "always",
        "RestartSec": 5,
        "RestartPreventExitStatus": "2 3",
        "SuccessExitStatus": 143,
        "MemoryMax": f"{memory_limit(plan, rank)}M",
        "LimitMEMLOCK": plan.kernels.on_gpu and "infinity",
        "NoNewPrivileges": "yes",
    }
    sections: dict[str, dict] = {
        "Unit": {
            "Description": f"llmdeploy: {label_of(plan.name)}",
            "Wants": "network-online.target",
            "After": "network-online.target",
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
    return '"' + escaped.replace("%", "%%").replace("$", "$$") + '"'
