#include "bounds.cuh"

#include <algorithm>

#include "core/rounding.h"
#include "for_each_id.cuh"

namespace tbe::cuda {
namespace {

// So that modules rarely share one.
constexpr int kMailboxes = 64;

// Never freed: a CUDA graph may hold their address.
Mailbox* mailboxes() {
  static Mailbox* const all = [] {
    void* memory = nullptr;
    const RelaxedCapture first_lookup_may_be_captured;
    check(cudaHostAlloc(&memory, kMailboxes * sizeof(Mailbox),
                        cudaHostAllocMapped | cudaHostAllocPortable),
          "allocate pinned memory");
    std::fill_n(static_cast<Mailbox*>(memory), kMailboxes, Mailbox{});
    return static_cast<Mailbox*>(memory);
  }();
  return all;
}

Mailbox* mailbox_on_device(const int64_t* counter) {
  void* address = nullptr;
  check(cudaHostGetDevicePointer(&address, mailboxes(), 0), "map pinned memory");
  return static_cast<Mailbox*>(address) + mix(reinterpret_cast<uintptr_t>(counter), 0) % kMailboxes;
}

void deliver_warnings(Runtime& runtime) {
  for (Mailbox* box = mailboxes(); box != mailboxes() + kMailboxes; ++box) {
    if (__atomic_load_n(&box->is_full, __ATOMIC_ACQUIRE) == 0) continue;
    const Fault fault = box->fault;
    if (__atomic_exchange_n(&box->is_full, 0, __ATOMIC_RELEASE) != 0)
      runtime.warn(warning_about(fault));
  }
}

__global__ void __launch_bounds__(kBlockThreads)
    check_indices(const BatchView batch, FaultTally* tally) {
  for_each_span_of_ids(batch, [&](const IdSpan& span) {
    span.for_each_id(batch, tally, [](unsigned /*position*/, int64_t /*row*/) {});
  });
}

}  // namespace

BoundsChecker::BoundsChecker(const BoundsCheck& check, Scratch& scratch) : check_(check) {
  if (check.mode != BoundsMode::kIgnore) scratch.upload(std::vector<FaultTally>(1), &tally_);
}

void BoundsChecker::count_bad_indices(const Stream& stream, const BatchView& batch) const {
  if (tally_ != nullptr) stream.launch(check_indices, threads_for_ids(batch), {}, batch, tally_);
}

FaultReport BoundsChecker::report() const {
  if (check_.mode != BoundsMode::kWarn) return {tally_};
  return {tally_, check_.counter, mailbox_on_device(check_.counter)};
}

void BoundsChecker::finish(const Stream& stream) const {
  if (check_.mode == BoundsMode::kWarn) deliver_warnings(stream.runtime());
  if (check_.mode != BoundsMode::kFatal) return;
  const FaultTally tally = stream.read(tally_, "BoundsCheckMode.FATAL");
  if (tally.count > 0) refuse(describe(tally.first));
}

}  // namespace tbe::cuda
