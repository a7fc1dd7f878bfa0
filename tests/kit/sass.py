"""Reads a kernel's machine code for faults that neither ptxas nor the emulator reports."""

import re
from typing import NamedTuple

_INSTRUCTION = re.compile(r"/\*[0-9a-f]{4,}\*/\s+(@!?U?P\d+\s+)?([A-Z]\S*)\s*([^;]*)")


class Instruction(NamedTuple):
    guarded: bool
    name: str
    operands: list[str]


class Sass:
    def __init__(self, text):
        self.code, self._labels = [], {}
        for line in text.splitlines():
            if label := re.match(r"(\.L_\w+):", line):
                self._labels[label[1]] = len(self.code)
            elif found := _INSTRUCTION.search(line):
                operands = [operand.strip() for operand in found[3].split(",")]
                self.code.append(Instruction(bool(found[1]), found[2], operands))

    def count(self, pattern):
        return sum(bool(re.match(pattern, each.name)) for each in self.code)

    def wgmma_hazards(self):
        """Instructions that write a `wgmma`'s registers between it and its wait."""
        hazards = []
        for number, product in enumerate(self.code):
            if product.name.startswith("HGMMA"):
                sums = _registers(
                    product.operands[0], int(re.search(r"64x(\d+)x", product.name)[1]) // 2
                )
                busy = sums | _registers(product.operands[1], 4)
                during = self._reachable(number + 1, until="WARPGROUP.DEPBAR")
                hazards += [each for each in during if _written(each) & busy]
        return hazards

    def early_accesses(self):
        """With dependent launch: accesses to global memory, but for weights, before the wait."""
        if not self.count("ACQBULK"):
            return []
        early = self._reachable(0, until="ACQBULK")
        accesses = (x for x in early if re.match(r"LDG|STG|ATOMG|RED|UTMALDG|EXIT", x.name))
        return [each for each in accesses if "CONSTANT" not in each.name]

    def _reachable(self, start, until):
        seen, pending = set(), [start]
        while pending:
            number = pending.pop()
            if (
                number in seen
                or number >= len(self.code)
                or self.code[number].name.startswith(until)
            ):
                continue
            seen.add(number)
            guarded, name, operands = self.code[number]
            if name.startswith("BRA"):
                pending.append(self._labels[re.search(r"\.L_\w+", operands[-1])[0]])
            if guarded or len(operands) > 1 or not name.startswith(("BRA", "EXIT")):
                pending.append(number + 1)
        return [self.code[number] for number in sorted(seen)]


def _registers(operand, count):
    found = re.match(r"R(\d+)", operand)
    return set(range(int(found[1]), int(found[1]) + count)) if found else set()


def _written(instruction):
    _, name, operands = instruction
    if name.startswith(("ST", "HGMMA", "BRA", "RED")):
        return set()
    if name.startswith(("SHFL", "LOP3")) and re.fullmatch(r"U?P\w", operands[0]):
        operands = operands[1:]
    wide = ".64" in name or "WIDE" in name or name == "CS2R"
    return _registers(operands[0], 4 if ".128" in name else 2 if wide else 1)
