// Forward: the order of its kernels, and of the sort that runs beside them.
#include "bounds.cuh"
#include "calls.cuh"
#include "group.cuh"
#include "pool.cuh"

namespace tbe::cuda {

void lookup(const Stream& stream, const Batch& batch, const ReadOptions& read,
            const BoundsCheck& check) {
  Scratch scratch;
  DeviceBatch on_device(batch, scratch);
  BoundsChecker checker(check, batch, scratch);
  Pooler pooler(batch, scratch);
  scratch.allocate(stream);

  on_device.send(stream, scratch, checker.tally());
  checker.count_bad_indices(stream, on_device.view());
  pooler.launch(stream, on_device.view(), read, checker.report());
  checker.finish(stream);
}

std::unique_ptr<Grouping> lookup_and_group(const Stream& stream, const Batch& batch,
                                           const ReadOptions& read, const BoundsCheck& check,
                                           const SavedRate& rate) {
  auto early = std::make_unique<EarlyGrouping>(stream, batch);
  BoundsChecker checker(check, batch, early->scratch);
  Pooler pooler(batch, early->scratch);
  early->scratch.allocate(stream);

  early->tally = checker.tally();
  Grouper& grouper = early->grouper;
  const BatchView& view = grouper.batch().view();
  grouper.batch().send(stream, early->scratch, checker.tally(), rate);
  if (grouper.groups().size == 0) {
    checker.count_bad_indices(stream, view);
    pooler.launch(stream, view, read, checker.report());
  } else {
    // The side stream touches only the scratch, so the caller may reuse its ids at once.
    grouper.make_entries(stream, checker.tally());
    cudaStream_t side = early->sorting.fork();
    pooler.launch(stream, view, read, checker.report());
    grouper.sort(side);
    early->sorting.end();
  }
  checker.finish(stream);
  return early;
}

}  // namespace tbe::cuda
