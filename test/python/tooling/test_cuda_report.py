"""The report on compiled kernels: its reading of cuobjdump, its arithmetic and its verdicts."""

from dataclasses import replace

import pytest

import cuda_report as report

SINK = "_ZN3tbe4cuda9sink_rowsINS_3SgdEfEEvPK5uint4PS3_"
FILL = "_ZN3tbe4cuda36_GLOBAL__N__d6d9e8e8_4_s_cu_793316d14fillEPi"
SCAN = "_ZN3cub17CUB_300001_SM_9006detail4scan16DeviceScanKernelIN3tbe4cuda3MaxEEEvT_"

# Abridged from the output of cuobjdump 13.
USAGE = f"""
Resource usage:
 Common:
  GLOBAL:29 CONSTANT[4]:232
 Function {SINK}:
  REG:26 STACK:0 SHARED:3072 LOCAL:0 CONSTANT[0]:544 TEXTURE:0 SURFACE:0 SAMPLER:0
 Function {FILL}:
  REG:30 STACK:256 SHARED:0 LOCAL:16 CONSTANT[0]:536 TEXTURE:0 SURFACE:0 SAMPLER:0
 Function {SCAN}:
  REG:64 STACK:8 SHARED:13328 LOCAL:0 CONSTANT[0]:564 TEXTURE:0 SURFACE:0 SAMPLER:0
"""
ELF = f"""
.nv.info.{FILL}
\tAttribute:\tEIATTR_CUDA_API_VERSION
.nv.info.{SINK}
\tAttribute:\tEIATTR_MAX_THREADS
\tFormat:\tEIFMT_SVAL
\tValue:\t0x100 0x1 0x1
.nv.info.{SCAN}
\tAttribute:\tEIATTR_CUDA_API_VERSION
"""
SASS = f"""
\tcode for sm_90
\t\tFunction : {SINK}
        /*0050*/                   LDG.E.128.CONSTANT R8, desc[UR4][R2.64] ;
        /*0060*/              @!P0 LDG.E.128.STRONG.SM R8, desc[UR8][R2.64] ;
        /*0070*/                   LDG.E.EF.128 R12, desc[UR8][R4.64] ;
        /*0080*/                   LDG.E.LTC128B R12, desc[UR8][R4.64] ;
        /*0090*/                   LDG.E.64 R12, desc[UR8][R4.64+0x128] ;
        /*00a0*/                   LDS.128 R4, [UR4+0x50] ;
        /*00b0*/                   STG.E.128 desc[UR8][R2.64], R4 ;
\t\tFunction : {FILL}
        /*01c0*/                   STL.128 [R1+0x10], R4 ;
        /*01d0*/               @P1 LDL R3, [R24] ;
\t\tFunction : {SCAN}
        /*0ca0*/                   STL [R1], R32 ;
        /*0cb0*/                   MATCH.ANY R3, R2 ;
"""


def parse(arch="sm_90"):
    return report.parse_kernels(report.ARCHITECTURES[arch], USAGE, ELF, SASS)


def test_reads_resources_and_instructions():
    sink, fill, _ = parse()
    assert (sink.registers, sink.stack_bytes, sink.local_bytes) == (26, 0, 0)
    assert (sink.wide_loads, sink.local_accesses) == (3, 0)
    assert (fill.registers, fill.stack_bytes, fill.local_bytes) == (30, 256, 16)
    assert (fill.wide_loads, fill.local_accesses) == (0, 2)


def test_block_size_is_the_launch_bound_if_there_is_one():
    assert [kernel.threads for kernel in parse()] == [256, 128, 128]


def test_static_shared_memory_leaves_out_the_drivers_part():
    assert [kernel.static_shared_bytes for kernel in parse("sm_90")] == [2048, 0, 12304]
    assert [kernel.static_shared_bytes for kernel in parse("sm_80")] == [3072, 0, 13328]


def test_names_are_short_and_tell_whose_a_kernel_is():
    assert [(kernel.short_name, kernel.is_ours, kernel.moves_rows) for kernel in parse()] == [
        ("sink_rows<Sgd, float>", True, True),
        ("fill", True, False),
        ("DeviceScanKernel<Max>", False, False),
    ]


# The expected warps are what cudaOccMaxActiveBlocksPerMultiprocessor (cuda_occupancy.h) gives.
@pytest.mark.parametrize(
    ("arch", "threads", "registers", "shared_bytes", "warps", "max_warps"),
    [
        ("sm_90", 128, 32, 0, 64, 64),
        ("sm_90", 128, 33, 0, 48, 64),  # registers come in eights
        ("sm_90", 128, 64, 0, 32, 64),
        ("sm_90", 128, 65, 0, 28, 64),
        ("sm_90", 128, 255, 0, 8, 64),
        ("sm_90", 64, 48, 0, 40, 64),  # 42 warps would fit, were the registers in one pool
        ("sm_90", 32, 16, 0, 32, 64),  # the limit on blocks
        ("sm_90", 1024, 65, 0, 0, 64),  # cannot launch
        ("sm_90", 128, 32, 13568, 64, 64),
        ("sm_90", 128, 32, 13569, 60, 64),  # with the driver's 1 KiB, past a sixteenth
        ("sm_80", 128, 32, 49152, 12, 64),
        ("sm_86", 64, 32, 0, 32, 48),
        ("sm_89", 64, 32, 0, 48, 48),
        ("sm_100", 128, 32, 49152, 16, 64),
    ],
)
def test_occupancy(arch, threads, registers, shared_bytes, warps, max_warps):
    found = report.occupancy(report.ARCHITECTURES[arch], threads, registers, shared_bytes)
    assert found == warps / max_warps


def test_only_kernels_that_have_dynamic_shared_memory_are_charged_for_it():
    sink = replace(parse()[0], threads=128, static_shared_bytes=13568)
    assert replace(sink, name="tbe::cuda::pool_rows<float>").occupancy == 1
    assert sink.occupancy < 1


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"stack_bytes": 8}, "spills or uses local memory"),
        ({"local_bytes": 8}, "spills or uses local memory"),
        ({"local_accesses": 1}, "spills or uses local memory"),
        ({"wide_loads": 0}, "has no 128-bit global load"),
        ({"matches": 1}, "has a MATCH instruction"),
    ],
)
def test_check_rejects_a_row_kernel(change, problem):
    sink = replace(parse()[0], **change)
    assert report.find_problems([sink]) == [f"sink_rows<Sgd, float> {problem}"]


def test_check_judges_neither_occupancy_nor_cub():
    sink, _, scan = parse()
    assert (sink.matches, scan.matches) == (0, 1)
    assert report.find_problems([replace(sink, registers=128), scan]) == []


def test_check_asks_of_other_kernels_only_that_they_avoid_local_memory():
    sink, fill, _ = parse()
    problems = report.find_problems([sink, replace(fill, registers=255)])
    assert problems == ["fill spills or uses local memory"]


def test_check_fails_without_a_row_kernel():
    assert report.find_problems([]) == ["found no kernel whose name ends in _rows"]


def test_report_lists_cub_apart():
    ours, cub = report.format_report(parse(), "sm_90").split("## CUB")
    assert "| `sink_rows<Sgd, float>` | 256 | 26 | 0 | 0 | 0 | 2048 | 8192 | 100% | 3 | 0 |" in ours
    assert "DeviceScanKernel" not in ours
    assert "`DeviceScanKernel`" in cub
