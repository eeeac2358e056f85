// The device's half of the bounds check. It has no kernel to itself in a training step: the
// kernels that read offsets and indices anyway count the bad ones, and the lookup reports them.
#pragma once

#include "core/faults.h"
#include "launch.cuh"
#include "mailbox.cuh"

namespace tbe::cuda {

struct FaultTally {
  unsigned long long count = 0;
  unsigned long long first_number = ~0ULL;
  Fault first = {};
};

// `number` is as for find_fault. Without a tally, nothing is checked.
__device__ __forceinline__ void count_fault(FaultTally* tally, int64_t number) {
  if (tally == nullptr) return;
  atomicAdd(&tally->count, 1ULL);
  atomicMin(&tally->first_number, static_cast<unsigned long long>(number));
}

__device__ __forceinline__ bool has_faults(const FaultTally* tally) {
  return tally != nullptr && tally->count != 0;
}

struct FaultReport {
  FaultTally* tally = nullptr;
  Mailbox* mailbox = nullptr;  // without one, the host reads the tally
  int64_t* counter = nullptr;  // with one, only the fault that makes it leave 0 is sent

  // For all threads of a kernel that runs after the counting. The first thread does the work.
  __device__ __forceinline__ void send(const BatchView& batch) const {
    if (blockIdx.x != 0 || threadIdx.x != 0 || !has_faults(tally)) return;
    find_fault(batch, static_cast<int64_t>(tally->first_number), tally->first);
    if (mailbox == nullptr) return;
    auto* const count = reinterpret_cast<unsigned long long*>(counter);
    if (count != nullptr && atomicAdd(count, tally->count) != 0) return;
    volatile int& is_full = mailbox->is_full;
    if (is_full != 0) return;  // an earlier fault is still to be reported
    mailbox->fault = tally->first;
    __threadfence_system();
    is_full = 1;
  }
};

}  // namespace tbe::cuda
