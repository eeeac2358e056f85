"""What the sm_90 instructions that our row kernels use do, apart from those that branch.

An instruction of the uniform datapath is the same one with a U before it.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from .registers import LANES, WORD, Registers, Values, following, in_all_lanes, is_predicate, signed

# Each gets the registers, the modifiers, and then the operands.
Handler = Callable[..., None]
HANDLERS: dict[str, Handler] = {}

_COMPARISONS = {
    name: getattr(operator, name.lower()) for name in ("LT", "LE", "GT", "GE", "EQ", "NE")
}
_COMBINATIONS = {"AND": operator.and_, "OR": operator.or_, "XOR": operator.xor}
_ACCESS_BYTES = {"U8": 1, "U16": 2, "64": 8, "128": 16}
_U32, _U64 = np.uint32, np.uint64


def handles(*opcodes: str) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        HANDLERS.update(dict.fromkeys(opcodes, handler))
        return handler

    return register


def _choice(table: dict[str, Any], modifiers: list[str], default: Any = None) -> Any:
    return next((table[name] for name in modifiers if name in table), default)


def _integer(words: Values, modifiers: list[str]) -> Values:
    words = words & _U64(WORD)
    return words.astype(np.int64) if "U32" in modifiers else signed(words)


def _split_carries(operands: tuple[str, ...]) -> tuple[list[str], list[str], list[str]]:
    """The predicates that get carries, the values, and the predicates that bring carries."""
    values = [i for i, operand in enumerate(operands) if not is_predicate(operand)]
    first, end = values[0], values[-1] + 1
    return list(operands[:first]), list(operands[first:end]), list(operands[end:])


def _write_sum(
    r: Registers, target: str, total: Values, out: list[str], carried: list[str]
) -> None:
    total = sum((r.predicate(each).astype(_U64) for each in carried), total)
    for number, predicate in enumerate(out):
        r.write(predicate, total >> _U64(32) > number)
    r.write(target, total)


def _lookup_table(table: str, a: Values, b: Values, c: Values) -> Values:
    result = a ^ a
    for row in range(8):
        if int(table, 16) >> row & 1:
            result |= (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
    return result


def _of_each_word(r: Registers, source: str, function: Callable[[int], int]) -> Values:
    return np.array([function(word) for word in r.word(source).tolist()], np.int64)


# A reduction in memory only counts, and no warp reads its result.
@handles("NOP", "CCTL", "DEPBAR", "YIELD", "RED", "REDG")
def _nothing(*_: object) -> None:
    pass


@handles("MOV", "S2R", "S2UR", "R2UR")
def _move(r: Registers, _: list[str], target: str, source: str) -> None:
    r.write(target, r.word(source))


@handles("CS2R")
def _zero_pair(r: Registers, _: list[str], target: str, source: str) -> None:
    r.write_pair(target, r.word(source))


@handles("SEL", "FSEL")
def _select(r: Registers, modifiers: list[str], target: str, a: str, b: str, flag: str) -> None:
    def read(operand: str) -> Values:
        return r.word(operand) if "0x" in operand else r.real(operand).view(_U32)

    r.write(target, np.where(r.predicate(flag), read(a), read(b)))


@handles("IADD3", "VIADD")
def _add(r: Registers, _: list[str], target: str, *operands: str) -> None:
    out, terms, carried = _split_carries(operands)
    _write_sum(r, target, sum(map(r.addend, terms), in_all_lanes(0)), out, carried)


@handles("IMAD")
def _multiply_add(r: Registers, modifiers: list[str], target: str, *operands: str) -> None:
    out, (a, b, c), carried = _split_carries(operands)
    product = (_integer(r.addend(a), modifiers) * _integer(r.addend(b), modifiers)).astype(_U64)
    if "WIDE" not in modifiers and "HI" not in modifiers:
        return _write_sum(r, target, (product & _U64(WORD)) + r.addend(c), out, carried)
    total = sum((r.predicate(each).astype(_U64) for each in carried), product + r.pair(c))
    for predicate in out:
        r.write(predicate, total < product)
    r.write(target, total >> _U64(32)) if "HI" in modifiers else r.write_pair(target, total)


@handles("LEA")
def _shift_add(r: Registers, modifiers: list[str], target: str, *operands: str) -> None:
    out, (a, b, *high, shift), carried = _split_carries(operands)
    value = r.addend(a) & _U64(WORD)
    if "SX32" in modifiers:
        value = signed(value).astype(_U64)
    elif high:
        value = value | r.word(high[0]) << _U64(32)
    value = value << _U64(int(shift, 16))
    value = value >> _U64(32) if "HI" in modifiers else value & _U64(WORD)
    _write_sum(r, target, value + r.addend(b), out, carried)


@handles("SHF")
def _shift(r: Registers, modifiers: list[str], target: str, low: str, by: str, high: str) -> None:
    value = r.word(low) | r.word(high) << _U64(32)
    most = 63 if {"U64", "S64"} & set(modifiers) else 32
    amount = r.word(by) % _U64(32) if "W" in modifiers else np.minimum(r.word(by), _U64(most))
    if "L" in modifiers:
        value = value << amount
    elif {"S32", "S64"} & set(modifiers):
        value = (value.astype(np.int64) >> amount.astype(np.int64)).astype(_U64)
    else:
        value = value >> amount
    r.write(target, value >> _U64(32) if "HI" in modifiers else value)


@handles("LOP3")
def _logic(r: Registers, _: list[str], *operands: str) -> None:
    *targets, a, b, c, table, _flag = operands
    result = _lookup_table(table, r.word(a), r.word(b), r.word(c)) & _U64(WORD)
    for target in targets:
        r.write(target, result != 0 if is_predicate(target) else result)


@handles("PLOP3")
def _predicate_logic(r: Registers, _: list[str], first: str, second: str, *operands: str) -> None:
    *inputs, first_table, second_table = operands
    values = [r.predicate(each) for each in inputs]
    r.write(first, _lookup_table(first_table, *values))
    r.write(second, _lookup_table(second_table, *values))


@handles("P2R")
def _pack_predicates(
    r: Registers, _: list[str], target: str, _pr: str, base: str, mask: str
) -> None:
    flags = sum(r.predicate(f"P{i}").astype(_U64) << _U64(i) for i in range(7))
    r.write(target, r.word(base) & ~r.word(mask) | flags & r.word(mask))


@handles("PRMT")
def _permute(r: Registers, _: list[str], target: str, low: str, selector: str, high: str) -> None:
    value, result = r.word(low) | r.word(high) << _U64(32), in_all_lanes(0)
    for place in range(4):
        choice = r.word(selector) >> _U64(4 * place)
        byte = value >> (choice & _U64(7)) * _U64(8) & _U64(0xFF)
        sign = (byte >> _U64(7)) * _U64(0xFF)
        result |= np.where(choice & _U64(8), sign, byte) << _U64(8 * place)
    r.write(target, result)


@handles("VIMNMX", "VIMNMX3")
def _extreme(r: Registers, modifiers: list[str], target: str, *operands: str) -> None:
    values = np.array([_integer(r.addend(each), modifiers) for each in operands[:-1]])
    r.write(target, np.where(r.predicate(operands[-1]), values.min(0), values.max(0)))


@handles("VIADDMNMX")
def _add_extreme(r: Registers, modifiers: list[str], target: str, *operands: str) -> None:
    a, b, c, is_minimum = operands
    total, bound = _integer(r.addend(a) + r.addend(b), modifiers), _integer(r.word(c), modifiers)
    least, greatest = np.minimum(total, bound), np.maximum(total, bound)
    r.write(target, np.where(r.predicate(is_minimum), least, greatest))


@handles("IABS")
def _absolute(r: Registers, _: list[str], target: str, source: str) -> None:
    r.write(target, abs(signed(r.word(source))))


@handles("POPC")
def _count_bits(r: Registers, _: list[str], target: str, source: str) -> None:
    r.write(target, _of_each_word(r, source, int.bit_count))


@handles("BREV")
def _reverse_bits(r: Registers, _: list[str], target: str, source: str) -> None:
    r.write(target, _of_each_word(r, source, lambda word: int(f"{word:032b}"[::-1], 2)))


@handles("FLO")
def _find_leading_one(r: Registers, modifiers: list[str], target: str, source: str) -> None:
    place = _of_each_word(r, source, int.bit_length) - 1
    r.write(target, np.where(place < 0, -1, 31 - place) if "SH" in modifiers else place)


def _write_comparison(
    r: Registers, modifiers: list[str], targets: list[str], result: Values, flag: str
) -> None:
    combine, other = _choice(_COMBINATIONS, modifiers), r.predicate(flag)
    r.write(targets[0], combine(result, other))
    r.write(targets[1], combine(~result, other))


@handles("ISETP")
def _compare_integers(r: Registers, modifiers: list[str], *operands: str) -> None:
    targets, sources, (flag, *low_halves) = _split_carries(operands)
    a, b = (_integer(r.word(each), modifiers) for each in sources)
    result = _COMPARISONS[modifiers[0]](a, b)
    if "EX" in modifiers:
        result = np.where(a == b, r.predicate(low_halves[0]), result)
    _write_comparison(r, modifiers, targets, result, flag)


@handles("FSETP")
def _compare_reals(r: Registers, modifiers: list[str], *operands: str) -> None:
    targets, sources, (flag,) = _split_carries(operands)
    a, b = map(r.real, sources)
    result = _COMPARISONS[modifiers[0][:2]](a, b)
    result = np.where(np.isnan(a) | np.isnan(b), modifiers[0].endswith("U"), result)
    _write_comparison(r, modifiers, targets, result, flag)


@handles("FADD")
def _add_reals(r: Registers, _: list[str], target: str, a: str, b: str) -> None:
    r.write(target, r.real(a) + r.real(b))


@handles("FMUL", "FFMA")
def _multiply_reals(r: Registers, _: list[str], target: str, a: str, b: str, *term: str) -> None:
    product = r.real(a).astype(np.float64) * r.real(b)
    r.write(target, sum(map(r.real, term), product).astype(np.float32))


@handles("MUFU")
def _function(r: Registers, modifiers: list[str], target: str, source: str) -> None:
    functions = {"RCP": np.reciprocal, "SQRT": np.sqrt, "EX2": np.exp2}
    r.write(target, functions[modifiers[0]](r.real(source)))


@handles("I2F", "I2FP")
def _to_real(r: Registers, modifiers: list[str], target: str, source: str) -> None:
    if {"U64", "S64"} & set(modifiers):
        raise NotImplementedError("a conversion from 64 bits")
    r.write(target, _integer(r.word(source), modifiers).astype(np.float32))


@handles("F2I")
def _to_integer(r: Registers, _: list[str], target: str, source: str) -> None:
    r.write(target, r.real(source).astype(np.int64))


def _halves(low: Values, high: Values) -> Values:
    low, high = (each.astype(np.float16).view(np.uint16).astype(_U64) for each in (low, high))
    return low | high << _U64(16)


@handles("F2FP")
def _pack_halves(r: Registers, modifiers: list[str], target: str, high: str, low: str) -> None:
    if "F16" not in modifiers:
        raise NotImplementedError("BF16")
    r.write(target, _halves(r.real(low), r.real(high)))


@handles("HADD2", "HFMA2")
def _half_arithmetic(r: Registers, modifiers: list[str], target: str, *operands: str) -> None:
    """The compiler uses these only to widen a half, and to make a constant."""
    if "F32" not in modifiers:
        return r.write(target, _halves(r.real(operands[-1]), r.real(operands[-2])))
    register, half = operands[1].split(".")
    bits = r.word(register) >> _U64(16 if half == "H1_H1" else 0)
    r.write(target, bits.astype(np.uint16).view(np.float16).astype(np.float32))


@handles("VOTE", "VOTEU")
def _vote(r: Registers, modifiers: list[str], *operands: str) -> None:
    *ballot, verdict, flag = operands
    votes = r.predicate(flag) & r.active
    for target in ballot:
        r.write(target, in_all_lanes(sum(1 << lane for lane in np.flatnonzero(votes).tolist())))
    r.write(verdict, np.full(LANES, votes.any() if "ANY" in modifiers else votes[r.active].all()))


@handles("SHFL")
def _shuffle(r: Registers, modifiers: list[str], _pt: str, target: str, *operands: str) -> None:
    source, lane, _whole_warp = operands
    own = {"IDX": in_all_lanes(0), "BFLY": r.word("SR_LANEID")}[modifiers[0]]
    r.write(target, r.word(source)[(own ^ r.word(lane)) % _U64(LANES)])


@handles("LDC")
def _load_constant(r: Registers, modifiers: list[str], target: str, place: str) -> None:
    size = _choice(_ACCESS_BYTES, modifiers, 4)
    (r.write_pair if size == 8 else r.write)(target, r.constant(place, size))


@handles("LD", "LDG", "LDS")
def _load(r: Registers, modifiers: list[str], target: str, place: str) -> None:
    size = _choice(_ACCESS_BYTES, modifiers, 4)
    data = np.zeros((LANES, max(size, 4)), np.uint8)
    for lane, address in r.places(place):
        data[lane, :size] = list(r.read_memory(address, size, "E" not in modifiers))
    for number, words in enumerate(data.view(_U32).T):
        r.write(following(target, number), words)


@handles("ST", "STG", "STS")
def _store(r: Registers, modifiers: list[str], place: str, source: str) -> None:
    size = _choice(_ACCESS_BYTES, modifiers, 4)
    words = [r.word(following(source, number)) for number in range(max(size // 4, 1))]
    data = np.array(words, _U32).T
    for lane, address in r.places(place):
        r.write_memory(address, data[lane].tobytes()[:size], "E" not in modifiers)
