// The calls that change rows outside a step.
#include "calls.cuh"
#include "scratch.cuh"
#include "staging.cuh"

namespace tbe::cuda {
namespace {

// A warp per row, whose lanes take the columns in turn.
__global__ void __launch_bounds__(kBlockThreads) decay_weights(const PendingDecay pending) {
  const GlobalDecay decay(pending.options, pending.clock);
  const int64_t row = warp_index();
  if (!decay.active() || row >= pending.table.rows) return;
  int64_t& prev_iter = *pending.table.prev_iter.row<int64_t>(row);
  if (decay.missed_steps(prev_iter) == 0) return;
  pending.scale(row, decay.factor(prev_iter), lane_index(), kWarpSize);
  __syncwarp();  // every lane has read prev_iter
  if (lane_index() == 0) prev_iter = *pending.clock.updates;
}

constexpr size_t kBytesPerThread = 16;

// A thread per kBytesPerThread of a row. A packed row is aligned to only two bytes.
__global__ void __launch_bounds__(kBlockThreads)
    copy_column(const Column column, const int32_t* slots, size_t count, char* rows,
                size_t row_bytes, bool into_slots) {
  const size_t threads_per_row = divide_up(column.bytes, kBytesPerThread);
  const size_t row = thread_index() / threads_per_row;
  if (row >= count) return;
  const size_t first = thread_index() % threads_per_row * kBytesPerThread;
  char* const in_slot = column.base + slots[row] * column.bytes;
  char* const packed = rows + row * row_bytes + column.offset;
  const char* const source = into_slots ? packed : in_slot;
  char* const target = into_slots ? in_slot : packed;
  for (size_t at = first; at < lesser(first + kBytesPerThread, column.bytes); at += 2) {
    *reinterpret_cast<uint16_t*>(target + at) = *reinterpret_cast<const uint16_t*>(source + at);
  }
}

}  // namespace

void apply_decay(const Stream& stream, const PendingDecay& pending) {
  stream.launch(decay_weights, pending.table.rows * kWarpSize, {}, pending);
}

// One block has the slots' numbers and then the rows, in pinned memory and again on the device.
SlotCopy::Finish copy_slots(const Stream& stream, const SlotCopy& copy) {
  require(!stream.is_capturing(), "stored tables cannot be captured in a CUDA graph");
  const bool into_slots = copy.direction == SlotCopy::Direction::kIntoSlots;
  const auto count = static_cast<int64_t>(copy.slots.size());
  const auto bytes = static_cast<int64_t>(count * copy.row_bytes);
  const int64_t slot_bytes = count * int64_t{sizeof(int32_t)};
  Scratch scratch;
  char* on_device = nullptr;
  scratch.reserve(slot_bytes + bytes, &on_device);
  scratch.allocate(stream);
  const auto staging = StagingBlock::take(stream, slot_bytes + bytes);
  char* const staged_rows = staging->data() + slot_bytes;
  char* const rows = on_device + slot_bytes;

  std::memcpy(staging->data(), copy.slots.data(), slot_bytes);
  if (into_slots) std::memcpy(staged_rows, copy.rows, bytes);
  stream.copy(on_device, staging->data(), slot_bytes + (into_slots ? bytes : 0));
  for (const Column& column : copy.columns.columns) {
    const auto threads = static_cast<int64_t>(count * divide_up(column.bytes, kBytesPerThread));
    stream.launch(copy_column, threads, {}, column, reinterpret_cast<const int32_t*>(on_device),
                  count, rows, copy.row_bytes, into_slots);
  }
  if (!into_slots) stream.copy(staged_rows, rows, bytes);
  staging->end_use(stream);
  if (into_slots) return nullptr;
  return [staging, staged_rows, bytes, columns = copy.columns.columns, target = copy.rows,
          row_bytes = static_cast<int64_t>(copy.row_bytes)] {
    staging->wait();
    for (int64_t row = 0; row < bytes; row += row_bytes) {
      for (const Column& column : columns) {
        std::memcpy(target + row + column.offset, staged_rows + row + column.offset, column.bytes);
      }
    }
  };
}

}  // namespace tbe::cuda
