"""Searches a kernel's SASS for two faults that neither ptxas nor the emulator reports."""

import re
from typing import NamedTuple

_LABEL = re.compile(r"(\.L_\w+):")
# An address in a comment, an optional predicate, the opcode, and the operands.
_INSTRUCTION = re.compile(r"/\*[0-9a-f]{4,}\*/\s+(@!?U?P\d+\s+)?([A-Z]\S*)\s*([^;]*)")
_WGMMA = "HGMMA"
_WGMMA_WAIT = "WARPGROUP.DEPBAR"
_DEPENDENT_LAUNCH_WAIT = "ACQBULK"
_GLOBAL_ACCESS_OR_EXIT = ("LDG", "STG", "ATOMG", "RED", "UTMALDG", "EXIT")


class Instruction(NamedTuple):
    is_predicated: bool
    opcode: str
    operands: list[str]


class Sass:
    """A listing from nvdisasm."""

    def __init__(self, listing):
        self.instructions = []
        self._label_positions = {}
        for line in listing.splitlines():
            if label := _LABEL.match(line):
                self._label_positions[label[1]] = len(self.instructions)
            elif match := _INSTRUCTION.search(line):
                predicate, opcode, operands = match.groups()
                operands = [operand.strip() for operand in operands.split(",")]
                self.instructions.append(Instruction(bool(predicate), opcode, operands))

    def count(self, opcode_pattern):
        return sum(1 for x in self.instructions if re.match(opcode_pattern, x.opcode))

    def wgmma_hazards(self):
        """The instructions that write one of a `wgmma`'s registers between it and its wait."""
        hazards = []
        for position, instruction in enumerate(self.instructions):
            if not instruction.opcode.startswith(_WGMMA):
                continue
            tokens = int(re.search(r"64x(\d+)x", instruction.opcode)[1])
            accumulator = _register_range(instruction.operands[0], tokens // 2)
            a_fragment = _register_range(instruction.operands[1], 4)
            for later in self._reachable(position + 1, until=_WGMMA_WAIT):
                if _written_registers(later) & (accumulator | a_fragment):
                    hazards.append(later)
        return hazards

    def early_accesses(self):
        """With dependent launch, the exits and global accesses that can come before the wait.

        Constant loads are allowed there, since they read weights.
        """
        if not self.count(_DEPENDENT_LAUNCH_WAIT):
            return []
        return [
            instruction
            for instruction in self._reachable(0, until=_DEPENDENT_LAUNCH_WAIT)
            if instruction.opcode.startswith(_GLOBAL_ACCESS_OR_EXIT)
            and "CONSTANT" not in instruction.opcode
        ]

    def _reachable(self, start, until):
        """The instructions on any path from `start` to the first one with the opcode `until`."""
        visited = set()
        pending = [start]
        while pending:
            position = pending.pop()
            if position in visited or position >= len(self.instructions):
                continue
            is_predicated, opcode, operands = self.instructions[position]
            if opcode.startswith(until):
                continue
            visited.add(position)
            if opcode.startswith("BRA"):
                pending.append(self._label_positions[re.search(r"\.L_\w+", operands[-1])[0]])
            is_conditional = is_predicated or len(operands) > 1
            if is_conditional or not opcode.startswith(("BRA", "EXIT")):
                pending.append(position + 1)
        return [self.instructions[position] for position in sorted(visited)]


def _register_range(operand, count):
    """The numbers of `count` registers from the operand on, if it is a register at all."""
    match = re.match(r"R(\d+)", operand)
    return set(range(int(match[1]), int(match[1]) + count)) if match else set()


def _written_registers(instruction):
    _, opcode, operands = instruction
    if opcode.startswith(("ST", _WGMMA, "BRA", "RED")):
        return set()
    destination = operands[0]
    if opcode.startswith(("SHFL", "LOP3")) and re.fullmatch(r"U?P\w", destination):
        destination = operands[1]  # these write a predicate too, which comes first
    if ".128" in opcode:
        return _register_range(destination, 4)
    if ".64" in opcode or "WIDE" in opcode or opcode == "CS2R":
        return _register_range(destination, 2)
    return _register_range(destination, 1)
