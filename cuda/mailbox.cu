#include "mailbox.cuh"

#include <algorithm>
#include <mutex>
#include <unordered_map>

#include "launch.cuh"

namespace tbe::cuda {
namespace {

constexpr int kMailboxesPerAllocation = 1024;

// They are never freed, since a CUDA graph may hold their address.
Mailbox* allocate_mailboxes() {
  void* memory = nullptr;
  const RelaxedCapture first_lookup_may_be_captured;
  check(cudaHostAlloc(&memory, kMailboxesPerAllocation * sizeof(Mailbox),
                      cudaHostAllocMapped | cudaHostAllocPortable),
        "allocate pinned memory");
  std::fill_n(static_cast<Mailbox*>(memory), kMailboxesPerAllocation, Mailbox{});
  return static_cast<Mailbox*>(memory);
}

}  // namespace

Mailbox& mailbox_of(const void* owner) {
  static std::mutex mutex;
  static auto* const by_owner = new std::unordered_map<const void*, Mailbox*>;
  static Mailbox* next = nullptr;
  const std::scoped_lock lock(mutex);
  if (const auto found = by_owner->find(owner); found != by_owner->end()) return *found->second;
  if (by_owner->size() % kMailboxesPerAllocation == 0) next = allocate_mailboxes();
  by_owner->emplace(owner, next);
  return *next++;
}

Mailbox* on_device(Mailbox& mailbox) {
  void* address = nullptr;
  check(cudaHostGetDevicePointer(&address, &mailbox, 0), "map pinned memory");
  return static_cast<Mailbox*>(address);
}

bool take_fault(Mailbox& mailbox, Fault& fault) {
  if (__atomic_load_n(&mailbox.is_full, __ATOMIC_ACQUIRE) == 0) return false;
  fault = mailbox.fault;
  return __atomic_exchange_n(&mailbox.is_full, 0, __ATOMIC_RELEASE) != 0;
}

void raise_error_in(Mailbox& mailbox) {
  Fault fault = {};
  if (!take_fault(mailbox, fault)) return;
  refuse(describe(fault), ". This was in an earlier batch, which has updated nothing");
}

}  // namespace tbe::cuda
