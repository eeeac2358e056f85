// Copies a batch's ids as every call reads them, and reports the bad ones.
#include "calls.cuh"
#include "device_batch.cuh"
#include "for_each_id.cuh"

namespace tbe::cuda {
namespace {

__global__ void __launch_bounds__(kBlockThreads)
    repair_indices(const BatchView batch, FaultTally* tally, int64_t* repaired) {
  for_each_span_of_ids(batch, [&](const IdSpan& span) {
    span.for_each_id(batch, tally,
                     [&](unsigned position, int64_t row) { repaired[position] = row; });
  });
}

__global__ void __launch_bounds__(kBlockThreads)
    report_faults(const BatchView batch, const FaultReport report) {
  report.send(batch);
}

}  // namespace

Faults repair(const Stream& stream, const Batch& batch, bool reports_faults,
              const RepairedIds& result) {
  Scratch scratch;
  DeviceBatch on_device(batch, scratch);
  FaultTally* tally = nullptr;
  if (reports_faults) scratch.upload(std::vector<FaultTally>(1), &tally);
  scratch.allocate(stream);
  on_device.send(stream, scratch, tally);

  const BatchView& view = on_device.view();
  stream.copy(result.offsets, view.offsets, view.ids.offsets.size);
  static_assert(kPaddingIndex == -1, "ids in no bag become padding by having all bits set");
  stream.fill_bytes(result.indices, 0xff, view.ids.indices.size);
  stream.launch(repair_indices, threads_for_ids(view), {}, view, tally, result.indices);
  if (!reports_faults) return {};
  stream.launch(report_faults, 1, {}, view, FaultReport{tally});
  const FaultTally found = stream.read(tally, "reporting bad ids");
  return {static_cast<int64_t>(found.count), found.first};
}

}  // namespace tbe::cuda
