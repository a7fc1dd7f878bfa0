"""An nvidia-smi for cards that are not there."""

import os
from dataclasses import dataclass, field


@dataclass
class FakeCard:
    """Sizes are in MiB. `processes` are listed by pid, and `unlisted` is in use without one."""

    name: str
    capability: str
    total: int
    reserved: int
    processes: dict[int, int] = field(default_factory=dict)
    unlisted: int = 0

    @property
    def free(self):
        return self.total - self.reserved - self.unlisted - sum(self.processes.values())

    @property
    def row(self):
        used = self.total - self.reserved - self.free
        return f"{self.name}, {self.capability}, {self.total}, {used}, {self.free}"


def install(folder, monkeypatch, *cards):
    """For this process and its children."""
    query = "--query-gpu=name,compute_cap,memory.total,memory.used,memory.free"
    lines = ["#!/bin/sh", 'case "$1 $2" in']
    for number, card in enumerate(cards):
        apps = "".join(f"{pid}, {size}\\n" for pid, size in card.processes.items())
        lines += [
            f"'{query} --id={number}') echo '{card.row}';;",
            f"'--query-compute-apps=pid,used_memory --id={number}') printf '{apps}';;",
        ]
    rows = "".join(f"{card.row}\\n" for card in cards)
    lines += [f"'{query} --format='*) printf '{rows}';;", "*) exit 2;;", "esac"]
    program = folder / "nvidia-smi"
    program.write_text("\n".join(lines))
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
