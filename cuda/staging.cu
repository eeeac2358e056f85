#include "staging.cuh"

#include <algorithm>
#include <mutex>
#include <vector>

namespace tbe::cuda {
namespace {

struct Blocks {
  std::mutex mutex;
  std::vector<StagingBlock*> dropped;
};

Blocks& blocks() {
  static auto* const all = new Blocks;
  return *all;
}

}  // namespace

std::shared_ptr<StagingBlock> StagingBlock::take(const Stream& stream, size_t bytes) {
  const RelaxedCapture another_thread_may_be_capturing;
  constexpr size_t kLeastBytes = size_t{64} << 10;
  const size_t size = size_t{1} << bit_width(greater(bytes, kLeastBytes) - 1);
  const auto drop = [](StagingBlock* block) {
    const std::scoped_lock lock(blocks().mutex);
    blocks().dropped.push_back(block);
  };
  StagingBlock* found = nullptr;
  {
    const std::scoped_lock lock(blocks().mutex);
    std::vector<StagingBlock*>& dropped = blocks().dropped;
    const auto fit = std::find_if(dropped.begin(), dropped.end(), [&](const StagingBlock* block) {
      return block->device_ == stream.device() && block->bytes_ == size && block->is_idle();
    });
    if (fit != dropped.end()) {
      found = *fit;
      dropped.erase(fit);
    }
  }
  return {found != nullptr ? found : new StagingBlock(stream.device(), size), drop};
}

StagingBlock::StagingBlock(int device, size_t bytes) : device_(device), bytes_(bytes) {
  void* memory = nullptr;
  check(cudaHostAlloc(&memory, bytes, cudaHostAllocDefault), "allocate pinned memory");
  data_ = static_cast<char*>(memory);
  check(cudaEventCreateWithFlags(&event_, cudaEventDisableTiming), "create an event");
}

bool StagingBlock::is_idle() const {
  const cudaError_t status = cudaEventQuery(event_);
  if (status != cudaErrorNotReady) check(status, "query an event");
  cudaGetLastError();
  return status == cudaSuccess;
}

void StagingBlock::end_use(const Stream& stream) const {
  check(cudaEventRecord(event_, stream.handle()), "record an event");
}

void StagingBlock::wait() const {
  const RelaxedCapture another_thread_may_be_capturing;
  check(cudaSetDevice(device_), "select the device");
  check(cudaEventSynchronize(event_), "finish a copy");
}

}  // namespace tbe::cuda
