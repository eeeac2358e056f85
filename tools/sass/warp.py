"""Steps one warp through a kernel, and counts the instructions that it issues."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from .binary import Instruction
from .registers import Launch, Registers, Values, is_predicate
from .semantics import HANDLERS

INSTRUCTION_BYTES = 16


@dataclass
class Path:
    """Lanes that run together. A branch splits them, and only a barrier joins them again."""

    lanes: Values
    address: int
    waits_for: str | None = None  # a convergence barrier, or "warp"


class Warp:
    def __init__(self, program: dict[int, Instruction], launch: Launch, number: int) -> None:
        self.program = program
        self.registers = Registers(launch, number)
        self.paths = [Path(self.registers.exists, 0)]
        self.barriers = {"warp": self.registers.exists}  # the lanes that each waits for
        self.issued: Counter[int] = Counter()  # by address

    def run(self) -> "Warp":
        """As on the device, an instruction counts also if its predicate is false in all lanes."""
        with np.errstate(all="ignore"):
            while self.paths:
                ready = [path for path in self.paths if path.waits_for is None]
                self._step(ready[-1]) if ready else self._join()
                self.paths = [path for path in self.paths if path.lanes.any()]
        return self

    def _step(self, path: Path) -> None:
        guard, opcode, modifiers, operands = instruction = self.program[path.address]
        self.issued[path.address] += 1
        path.address += INSTRUCTION_BYTES
        lanes = self.registers.active = path.lanes & self.registers.predicate(guard)
        if opcode == "EXIT":
            path.lanes = path.lanes & ~lanes
        elif opcode == "BRA":
            self._branch(path, lanes, instruction)
        elif opcode == "BSSY":
            self.barriers[operands[0]] = lanes
        elif opcode == "BREAK":
            for condition in operands[:-1]:
                lanes = lanes & self.registers.predicate(condition)
            self.barriers[operands[-1]] = self.barriers[operands[-1]] & ~lanes
        elif opcode in ("BSYNC", "WARPSYNC"):
            path.waits_for = operands[0] if opcode == "BSYNC" else "warp"
        elif handler := HANDLERS.get(opcode) or HANDLERS.get(opcode.removeprefix("U")):
            handler(self.registers, modifiers, *operands)
        else:
            raise NotImplementedError(f"tools/sass/semantics.py lacks {instruction}")

    def _branch(self, path: Path, lanes: Values, instruction: Instruction) -> None:
        *conditions, target = instruction.operands
        if "DIV" in instruction.modifiers:  # taken if some lanes of the warp are elsewhere
            lanes = lanes & (len(self.paths) > 1)
        for condition in filter(is_predicate, conditions):
            lanes = lanes & self.registers.predicate(condition)
        path.lanes = path.lanes & ~lanes
        self.paths.append(Path(lanes, int(target, 16)))

    def _join(self) -> None:
        """Releases a barrier that all its lanes have reached, except those that have exited."""
        for barrier in dict.fromkeys(path.waits_for for path in self.paths):
            arrived = [path for path in self.paths if path.waits_for == barrier]
            others = [path for path in self.paths if path.waits_for != barrier]
            if any((path.lanes & self.barriers[barrier]).any() for path in others):
                continue
            lanes = np.any([path.lanes for path in arrived], axis=0)
            self.paths = [*others, Path(lanes, arrived[0].address)]
            return
        raise RuntimeError("the lanes wait for each other at different barriers")
