#include "bounds.cuh"

#include "for_each_id.cuh"

namespace tbe::cuda {
namespace {

__global__ void __launch_bounds__(kBlockThreads)
    check_indices(const BatchView batch, FaultTally* tally) {
  for_each_span_of_ids(batch, [&](const IdSpan& span) {
    span.for_each_id(batch, tally, [](unsigned /*position*/, int64_t /*row*/) {});
  });
}

}  // namespace

BoundsChecker::BoundsChecker(const BoundsCheck& check, const Batch& batch, Scratch& scratch)
    : check_(check) {
  if (check.mode == BoundsMode::kWarn) mailbox_ = &mailbox_of(check.counter);
  if (check.mode == BoundsMode::kRaise) {
    mailbox_ = &mailbox_of(batch.tables[0].weights.base);
    raise_error_in(*mailbox_);
  }
  if (check.mode != BoundsMode::kIgnore) scratch.upload(std::vector<FaultTally>(1), &tally_);
}

void BoundsChecker::count_bad_indices(const Stream& stream, const BatchView& batch) const {
  if (tally_ != nullptr) stream.launch(check_indices, threads_for_ids(batch), {}, batch, tally_);
}

FaultReport BoundsChecker::report() const {
  return {tally_, mailbox_ == nullptr ? nullptr : on_device(*mailbox_), check_.counter};
}

void BoundsChecker::finish(const Stream& stream) const {
  if (Fault fault = {}; check_.mode == BoundsMode::kWarn && take_fault(*mailbox_, fault)) {
    stream.runtime().warn(warning_about(fault));
  }
  if (check_.mode != BoundsMode::kFatal) return;
  const FaultTally tally = stream.read(tally_, "BoundsCheckMode.FATAL");
  if (tally.count > 0) refuse(describe(tally.first));
}

}  // namespace tbe::cuda
