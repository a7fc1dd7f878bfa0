"""Remembers on disk which checks have passed, so that a later start can skip them."""

import hashlib
import os
from pathlib import Path

from llmdeploy.plans.model_plan import Kernels
from llmdeploy.runner.kernel_check.call_summary import summarize
from llmdeploy.runner.kernel_check.op_call import OpCall
from llmdeploy.runner.lowering import package_versions
from llmdeploy.spec import machine
from llmdeploy.storage import cache_dir, source_digest


class PassCache:
    """The keys that have passed with these cards, this driver, and this JAX and llmdeploy.

    Each key is an empty file, so several processes can add to the cache without a lock.
    """

    def __init__(self, kernels: Kernels) -> None:
        cards = sorted({card.name for card in machine.cards()}) if kernels.on_gpu else []
        driver = machine.driver_version(kernels.backend)
        software = package_versions(), source_digest(), os.environ.get("XLA_FLAGS")
        self._folder = cache_dir("checks") / _digest(f"{cards} {driver} {software}")
        self._folder.mkdir(exist_ok=True)

    def __contains__(self, key: str) -> bool:
        return self._path(key).exists()

    def add(self, key: str) -> None:
        self._path(key).touch()

    def _path(self, key: str) -> Path:
        return self._folder / _digest(key)


def call_key(kernels: Kernels, call: OpCall) -> str:
    """Returns all that decides the call's code. It leaves out tile settings that are not read."""
    arguments = call.arguments
    if name := call.state_name:
        # The size of a cache depends on the free memory, so only its type counts.
        arguments[name] = getattr(arguments[name], "cache_type", None)
    target = kernels.family, kernels.backend, kernels.target, kernels.processors
    return f"{target} {call.operation} {arguments} {summarize(kernels, call)}"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]
