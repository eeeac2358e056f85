// SINK: the kernel that hands each distinct row's summed gradient to a sink. A Sink has:
//
//   kWidestVector                 the most elements that a lane should move at once
//   kRegisters                    what a thread needs for a row of one round
//   fits_registers(table, width)  whether RegisterLanes of that width can serve the table
//   for_table(table, index)       an object for the rows of that table, with
//     expect(row)                   this lane's run will come up
//     fetch(row, lanes)             starts the loads of a row
//     take(row, entry, lanes)       the lanes hold its gradient; `entry` is the run's first
#pragma once

#include "core/size_limits.h"
#include "lanes.cuh"
#include "window.cuh"

namespace tbe::cuda {

// How the lanes hold a row. Each table has the fastest way that it allows, and each way a kernel.
enum class Holding : uint8_t { kOneRound, kTwoRounds, kStaged };

template <class Sink, Holding kHolding>
using LanesFor =
    std::conditional_t<kHolding == Holding::kOneRound, RegisterLanes<Sink::kWidestVector, 1>,
                       std::conditional_t<kHolding == Holding::kTwoRounds,
                                          RegisterLanes<kNarrowWidth, 2>, StagedLanes>>;

template <class Sink>
TBE_INLINE Holding holding_of(const Sink& sink, const Table& table) {
  const auto fits = [&](int width, int rounds) {
    return table.dim <= rounds * kColumnsPerRound && table.rows <= UINT32_MAX &&
           sink.fits_registers(table, width);
  };
  if (fits(Sink::kWidestVector, 1)) return Holding::kOneRound;
  return fits(kNarrowWidth, 2) ? Holding::kTwoRounds : Holding::kStaged;
}

// The warp's groups, sized for this table, take the listed runs in turn.
template <class Lanes, class RowNumber, class TableSink>
__device__ __forceinline__ void sink_runs(const Reduction& reduction, const TableSink& sink,
                                          int dim, unsigned first_entry, WindowMemory& memory,
                                          int run_count) {
  const LaneGroup group(divide_up<unsigned>(dim, Lanes::kWidth));
  const Run* next = memory.runs + group.index;
  TBE_NO_UNROLL
  for (; run_count > 0; run_count -= group.groups, next += group.groups) {
    const Run run = *next;
    const auto row = static_cast<RowNumber>(run.row);
    Lanes lanes({group, run.terms == 0 ? 0 : dim}, &memory + 1);
    sink.fetch(row, lanes);
    lanes.for_each_slice([&](const auto& slice) {
      if (slice.columns.count <= 0) return;
      slice.set_gradient(sum_run<Lanes::kWidth>(reduction, memory, run, slice.columns));
    });
    sink.take(row, first_entry + run.place, lanes);
  }
}

// A warp per window. It works through its runs table by table, and leaves the tables that are held
// in another way to that kernel. In its shared memory, staged gradients follow the WindowMemory.
template <class Sink, Holding kHolding>
__global__ void __launch_bounds__(
    kBlockThreads, blocks_with_registers(kHolding == Holding::kOneRound ? Sink::kRegisters : 128))
    sink_rows(const Reduction reduction, const Sink sink, int shared_bytes_per_warp) {
  constexpr bool kInRegisters = kHolding != Holding::kStaged;
  const Groups& groups = reduction.groups;
  auto& memory =
      *reinterpret_cast<WindowMemory*>(reinterpret_cast<char*>(tbe_shared_memory) +
                                       ptrdiff_t{warp_in_block()} * shared_bytes_per_warp);
  const unsigned first = warp_index() * reduction.window;
  const unsigned allowed = has_faults(reduction.tally) ? 0 : kFullWarp;
  const Run own = read_window(reduction, first, memory);
  for (unsigned waiting = allowed & __ballot_sync(kFullWarp, own.terms != 0); waiting != 0;) {
    const int32_t index = table_of(groups, __shfl_sync(kFullWarp, own.row, lowest_bit(waiting)));
    const int64_t first_key = groups.first_keys[index];
    Table table = groups.tables[index];
    const bool is_own = own.terms != 0 && table.contains(own.row - first_key);
    const unsigned owners = __ballot_sync(kFullWarp, is_own);
    waiting &= ~owners;
    if (holding_of(sink, table) != kHolding) continue;
    // They are FP32 already. Saying so lets the compiler drop the code for other types.
    for (RowArray& state : table.states) state.dtype = kInRegisters ? DType::kFloat32 : state.dtype;

    const auto rows = sink.for_table(table, index);
    if (is_own) rows.expect(own.row - first_key);
    list_runs(owners, own, first_key, memory);
    __syncwarp();
    sink_runs<LanesFor<Sink, kHolding>, std::conditional_t<kInRegisters, uint32_t, int64_t>>(
        reduction, rows, table.dim, first, memory, __popc(owners));
    __syncwarp();
  }
}

template <Holding kHolding, class Sink>
void sink_tables(const Stream& stream, const Batch& batch, const Reduction& reduction,
                 const Sink& sink) {
  using Lanes = LanesFor<Sink, kHolding>;
  static_assert(sizeof(WindowMemory) + Lanes::staged_bytes(kMaxDim) <= kSharedBytesPerBlock);
  int max_dim = 0;
  for (const Segment& segment : batch.segments) {
    const Table& table = batch.tables[segment.table];
    if (table.trainable && holding_of(sink, table) == kHolding)
      max_dim = greater(max_dim, table.dim);
  }
  if (max_dim == 0) return;
  const int bytes = sizeof(WindowMemory) + Lanes::staged_bytes(max_dim);
  const int warps = lesser(kSharedBytesPerBlock / bytes, kBlockWarps);
  stream.launch(sink_rows<Sink, kHolding>,
                divide_up(reduction.groups.size, reduction.window) * kWarpSize,
                {warps * kWarpSize, warps * bytes}, reduction, sink, bytes);
}

// Launches a kernel for each Holding that the batch needs.
template <class Sink>
void sink_groups(const Stream& stream, const Batch& batch, const Groups& groups,
                 const OutputGradient& gradient, const ChunkSums& sums, const Sink& sink,
                 const FaultTally* tally = nullptr) {
  const Reduction reduction = {groups, gradient, sums,
                               stream.items_per_warp(groups.size, 2, kWarpSize), tally};
  sink_tables<Holding::kOneRound>(stream, batch, reduction, sink);
  sink_tables<Holding::kTwoRounds>(stream, batch, reduction, sink);
  sink_tables<Holding::kStaged>(stream, batch, reduction, sink);
}

}  // namespace tbe::cuda
