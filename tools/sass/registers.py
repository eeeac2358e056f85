"""The registers and memories of one warp, and how an instruction's operands name them."""

import ctypes
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

LANES = 32
WORD = 0xFFFFFFFF

Values = np.ndarray  # one per lane; a word is held in a uint64, so that carries can be seen

_PARAMETERS = 0x210  # where they start in the constant bank of sm_90
_REGISTER = re.compile(r"U?R(\d+|Z)")
_PREDICATE = re.compile(r"!?U?P[\dT]")


class Launch(NamedTuple):
    parameters: bytes
    blocks: int
    block_shape: tuple[int, int]  # threads in x and y

    @property
    def warps_per_block(self) -> int:
        return -(-self.block_shape[0] * self.block_shape[1] // LANES)


def is_predicate(operand: str) -> bool:
    return _PREDICATE.fullmatch(operand) is not None


def following(register: str, distance: int = 1) -> str:
    """The register that holds a further word of a wide value."""
    prefix = register.rstrip("0123456789")
    return register if prefix == register else f"{prefix}{int(register[len(prefix) :]) + distance}"


def in_all_lanes(value: int) -> Values:
    return np.full(LANES, value, np.uint64)


def signed(words: Values) -> Values:
    return words.astype(np.uint32).view(np.int32).astype(np.int64)


class Registers:
    """Global loads read this process's memory. Global stores are only noted, in ``stores``.

    A load of just what this warp has stored gets that value.
    """

    def __init__(self, launch: Launch, warp: int) -> None:
        block, warp_in_block = divmod(warp, launch.warps_per_block)
        thread = np.arange(LANES, dtype=np.uint64) + np.uint64(warp_in_block * LANES)
        width, height = launch.block_shape
        self.exists = thread < width * height
        self.active = self.exists  # the lanes that run the present instruction
        self.words: dict[str, Values] = defaultdict(lambda: in_all_lanes(0))
        self.words |= {
            "SR_TID.X": thread % np.uint64(width),
            "SR_TID.Y": thread // np.uint64(width),
        }
        self.words |= {"SR_CTAID.X": in_all_lanes(block), "SR_LANEID": thread % np.uint64(LANES)}
        self.predicates: dict[str, Values] = defaultdict(lambda: np.zeros(LANES, bool))
        self.predicates |= dict.fromkeys(["PT", "UPT"], np.ones(LANES, bool))
        sizes = np.array([width, height, 1, launch.blocks, 1, 1], np.uint32).tobytes()
        self.constants = sizes.ljust(_PARAMETERS, b"\0") + launch.parameters + bytes(8)
        self.shared = bytearray(64 * 1024)
        self.stores: dict[int, bytes] = {}

    def predicate(self, operand: str) -> Values:
        return self.predicates[operand.lstrip("!")] ^ operand.startswith("!")

    def word(self, operand: str) -> Values:
        """A leading minus is left to the caller, since an addition must keep its carry."""
        if operand.startswith("~"):
            return self.word(operand[1:]) ^ np.uint64(WORD)
        if operand.startswith("c["):
            return self.constant(operand, 4)
        if operand.lstrip("-").startswith("0x"):
            return in_all_lanes(int(operand, 16) & WORD)
        if not (_REGISTER.fullmatch(operand) or operand.startswith("SR")):
            raise NotImplementedError(f"the operand {operand}")
        return self.words[operand]

    def addend(self, operand: str) -> Values:
        if operand.startswith("-") and not operand.startswith("-0x"):
            return np.uint64(WORD + 1) - self.word(operand[1:])
        return self.word(operand)

    def pair(self, operand: str) -> Values:
        """A 64-bit value."""
        if operand.startswith("-"):
            return np.uint64(0) - self.pair(operand[1:])
        return self.word(operand) | self.word(following(operand)) << np.uint64(32)

    def real(self, operand: str) -> Values:
        if operand.startswith("-"):
            return -self.real(operand[1:])
        if operand.startswith("|"):
            return abs(self.real(operand.strip("|")))
        if _REGISTER.fullmatch(operand) or operand.startswith("c["):
            return self.word(operand).astype(np.uint32).view(np.float32)
        return np.full(LANES, float(operand.replace("QNAN", "nan")), np.float32)

    def constant(self, operand: str, size: int) -> Values:
        places = self.address(operand).tolist()
        values = [int.from_bytes(self.constants[at : at + size], "little") for at in places]
        return np.array(values, np.uint64)

    def address(self, operand: str) -> Values:
        """The sum in the operand's last brackets."""
        total = in_all_lanes(0)
        for term in operand[operand.rindex("[") + 1 : -1].split("+"):
            if term.endswith(".64"):
                total = total + self.pair(term.removesuffix(".64"))
            else:
                total = total + signed(self.word(term)).astype(np.uint64)
        return total

    def write(self, target: str, values: Values) -> None:
        if target.endswith(("RZ", "PT")):
            return
        if values.dtype == np.float32:
            values = values.view(np.uint32)
        is_flag = is_predicate(target)
        values = values if is_flag else values.astype(np.uint64) & np.uint64(WORD)
        file = self.predicates if is_flag else self.words
        if not target.startswith("U"):
            file[target] = np.where(self.active, values, file[target])
        elif self.active.any():  # a uniform register is one for the whole warp
            file[target] = np.full_like(values, values[self.active.argmax()])

    def write_pair(self, target: str, values: Values) -> None:
        self.write(target, values)
        self.write(following(target), values.astype(np.uint64) >> np.uint64(32))

    def places(self, operand: str) -> Iterator[tuple[int, int]]:
        """Each active lane, and the address that it names."""
        addresses = self.address(operand).tolist()
        return ((lane, addresses[lane]) for lane in np.flatnonzero(self.active).tolist())

    def read_memory(self, address: int, size: int, is_shared: bool) -> bytes:
        if is_shared:
            return bytes(self.shared[address : address + size])
        own = self.stores.get(address, b"")
        return own[:size] if len(own) >= size else ctypes.string_at(address, size)

    def write_memory(self, address: int, data: bytes, is_shared: bool) -> None:
        if is_shared:
            self.shared[address : address + len(data)] = data
        else:
            self.stores[address] = data
