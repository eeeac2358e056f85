"""Stepping a warp through machine code: what it counts, stores and refuses."""

import ctypes
import struct

import pytest

from sass import binary
from sass.registers import Launch
from sass.warp import Warp


def run(source, parameters=b""):
    lines = source.strip().splitlines()
    listing = "\n".join(f"/*{16 * i:04x}*/ {line.strip()} ;" for i, line in enumerate(lines))
    return Warp(binary.instructions(listing), Launch(parameters, 1, (32, 1)), 0).run()


def test_both_sides_of_a_branch_count_and_the_rest_once():
    warp = run("""
        S2R R0, SR_TID.X
        ISETP.GE.AND P0, PT, R0, 0x8, PT
        BSSY B0, 0x80
        @P0 BRA 0x60
        MOV R1, 0x1
        BRA 0x70
        MOV R1, 0x2
        BSYNC B0
        @!PT MOV R1, 0x3
        EXIT
    """)
    assert list(warp.issued.values()).count(2) == 1  # each side reaches the BSYNC
    assert warp.issued.total() == 11
    assert warp.registers.word("R1").tolist() == 8 * [1] + 24 * [2]


def test_a_loop_counts_for_its_longest_lane():
    warp = run("""
        S2R R0, SR_TID.X
        VIADD R0, R0, 0xffffffff
        ISETP.GT.AND P0, PT, R0, RZ, PT
        @P0 BRA 0x10
        EXIT
    """)
    assert warp.issued[0x10] == 31


def test_loads_read_memory_and_stores_are_only_noted():
    values = (ctypes.c_float * 32)(*range(32))
    address = ctypes.addressof(values)
    source = """
        S2R R0, SR_TID.X
        LDC.64 R2, c[0x0][0x210]
        LEA R2, P0, R0, R2, 0x2
        IMAD.X R3, RZ, RZ, R3, P0
        LDG.E R4, desc[UR4][R2.64]
        SHFL.BFLY PT, R5, R4, 0x1, 0x1f
        FFMA R4, R4, 100, -R5
        STG.E desc[UR4][R2.64], R4
        EXIT
    """
    stores = run(source, struct.pack("Q", address)).registers.stores
    assert stores == {address + 4 * i: struct.pack("f", 100 * i - (i ^ 1)) for i in range(32)}
    assert list(values) == list(range(32))


def test_an_unknown_instruction_is_named():
    with pytest.raises(NotImplementedError, match="DADD"):
        run("DADD R0, R2, R4")
