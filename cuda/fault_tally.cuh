// The device's half of the bounds check. It has no kernel to itself in a training step: the
// kernels that read offsets and indices anyway count the bad ones, and the lookup reports them.
#pragma once

#include "core/faults.h"
#include "launch.cuh"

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

// Host memory into which a kernel drops a counter's first fault, for a later call to find.
struct Mailbox {
  Fault fault;
  int is_full;
};

struct FaultReport {
  FaultTally* tally = nullptr;
  int64_t* counter = nullptr;  // without these two, the host reads the tally
  Mailbox* mailbox = nullptr;

  // For all threads of a kernel that runs after the counting. The first thread does the work.
  __device__ __forceinline__ void send(const BatchView& batch) const {
    if (blockIdx.x != 0 || threadIdx.x != 0 || tally == nullptr || tally->count == 0) return;
    find_fault(batch, static_cast<int64_t>(tally->first_number), tally->first);
    if (counter == nullptr) return;
    if (atomicAdd(reinterpret_cast<unsigned long long*>(counter), tally->count) != 0) return;
    volatile int& is_full = mailbox->is_full;
    if (is_full != 0) return;  // another module's warning is waiting; this one is only counted
    mailbox->fault = tally->first;
    __threadfence_system();
    is_full = 1;
  }
};

}  // namespace tbe::cuda
