"""A fake nvidia-smi, which reports cards that are not there."""

import os
from dataclasses import dataclass, field


@dataclass
class FakeCard:
    """Sizes are in MiB. `processes` maps a pid to its memory; `unlisted` memory has no pid."""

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
    def csv_row(self):
        used = self.total - self.reserved - self.free
        return f"{self.name}, {self.capability}, {self.total}, {used}, {self.free}"


def install(folder, monkeypatch, *cards):
    """Puts the fake nvidia-smi first on the PATH of this process and its children."""
    query = "--query-gpu=name,compute_cap,memory.total,memory.used,memory.free"
    lines = ["#!/bin/sh", 'case "$1 $2" in']
    for index, card in enumerate(cards):
        apps = "".join(f"{pid}, {size}\\n" for pid, size in card.processes.items())
        lines += [
            f"'{query} --id={index}') echo '{card.csv_row}';;",
            f"'--query-compute-apps=pid,used_memory --id={index}') printf '{apps}';;",
        ]
    rows = "".join(f"{card.csv_row}\\n" for card in cards)
    lines += [f"'{query} --format='*) printf '{rows}';;", "*) exit 2;;", "esac"]
    program = folder / "nvidia-smi"
    program.write_text("\n".join(lines))
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
