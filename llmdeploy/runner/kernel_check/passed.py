"""Remembers what has passed, for one kind of card, one driver, and one JAX and llmdeploy."""

from __future__ import annotations

import hashlib
import os
from pathlib import Path

from llmdeploy.plans.plan import Kernels
from llmdeploy.runner.kernel_check.calls import Call
from llmdeploy.runner.kernel_check.outline import outline
from llmdeploy.runner.lowering import package_versions
from llmdeploy.spec import machine
from llmdeploy.storage import cache_dir, source_digest


class Passed:
    """An empty file stands for each thing that has passed, so processes need no lock."""

    def __init__(self, kernels: Kernels) -> None:
        cards = sorted({card.name for card in machine.cards()}) if kernels.on_gpu else []
        driver = machine.driver_version(kernels.backend)
        software = package_versions(), source_digest(), os.environ.get("XLA_FLAGS")
        self._folder = cache_dir("checks") / _digest(f"{cards} {driver} {software}")
        self._folder.mkdir(exist_ok=True)

    def __contains__(self, subject: str) -> bool:
        return self._path(subject).exists()

    def add(self, subject: str) -> None:
        self._path(subject).touch()

    def _path(self, subject: str) -> Path:
        return self._folder / _digest(subject)


def subject_of(kernels: Kernels, call: Call) -> str:
    """All that decides the call's code. Tile settings that it does not read are left out."""
    arguments = call.arguments
    if name := call.state_name:  # its size follows the memory that is free
        arguments[name] = getattr(arguments[name], "kind", None)
    family = kernels.family, kernels.backend, kernels.target, kernels.processors
    return f"{family} {call.operation} {arguments} {outline(kernels, call)}"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]
