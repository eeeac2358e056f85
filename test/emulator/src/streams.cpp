// Streams and events. A stream is a queue, which runs only when something depends on it.

#include "emulator/streams.h"

#include <cstdint>
#include <deque>
#include <list>
#include <utility>

#include "device.h"
#include "emulator/emulator.h"

struct CUstream_st {
  std::deque<std::function<void()>> queue;
  int64_t started = 0;  // How much of all that was ever queued has left the queue.

  [[nodiscard]] int64_t end() const { return started + static_cast<int64_t>(queue.size()); }
};

// The point in a stream's work at which the event was last recorded.
struct CUevent_st {
  cudaStream_t stream = nullptr;
  int64_t position = 0;
};

namespace tbe::emulator {
namespace {

using detail::device;

// One piece of work in this many runs as early as it can, to expose a missing wait before it.
constexpr int kLatePerEarly = 4;

std::list<CUstream_st>& all_streams() {
  static auto* const streams = new std::list<CUstream_st>;
  return *streams;
}

// After a fault, the work that is left may point to memory that its caller has freed.
void drop_all_work() {
  for (CUstream_st& stream : all_streams()) {
    stream.started = stream.end();
    stream.queue.clear();
  }
}

void run_until(CUevent_st point) {
  while (point.stream != nullptr && point.stream->started < point.position) {
    const std::function<void()> work = std::move(point.stream->queue.front());
    point.stream->queue.pop_front();
    ++point.stream->started;
    try {
      work();
    } catch (const Fault&) {
      drop_all_work();
      throw;
    }
  }
}

CUevent_st end_of(cudaStream_t stream) { return {stream, stream == nullptr ? 0 : stream->end()}; }

}  // namespace

void defer(cudaStream_t stream, std::function<void()> work) {
  const std::scoped_lock lock(device().mutex);
  stream == nullptr ? work() : void(stream->queue.push_back(std::move(work)));
}

void finish(cudaStream_t stream) {
  const std::scoped_lock lock(device().mutex);
  run_until(end_of(stream));
}

int64_t pending_work() {
  const std::scoped_lock lock(device().mutex);
  int64_t count = 0;
  for (const CUstream_st& stream : all_streams()) count += stream.end() - stream.started;
  return count;
}

void detail::enqueue(cudaStream_t stream, std::function<void()> work) {
  const std::scoped_lock lock(device().mutex);
  defer(stream, std::move(work));
  if (stream != nullptr && device().random.below(kLatePerEarly) == 0) finish(stream);
}

}  // namespace tbe::emulator

namespace emulator = tbe::emulator;

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -1;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned /*flags*/,
                                         int /*priority*/) {
  const std::scoped_lock lock(emulator::device().mutex);
  *stream = &emulator::all_streams().emplace_back();
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  const std::scoped_lock lock(emulator::device().mutex);
  ++emulator::device().counters.stream_synchronizations;
  emulator::finish(stream);
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned /*flags*/) {
  *event = new CUevent_st;
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  const std::scoped_lock lock(emulator::device().mutex);
  *event = emulator::end_of(stream);
  return cudaSuccess;
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  const std::scoped_lock lock(emulator::device().mutex);
  const bool is_pending = event->stream != nullptr && event->stream->started < event->position;
  return is_pending ? cudaErrorNotReady : cudaSuccess;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  const std::scoped_lock lock(emulator::device().mutex);
  ++emulator::device().counters.stream_synchronizations;
  emulator::run_until(*event);
  return cudaSuccess;
}

// As in CUDA, recording the event again does not change what is waited for.
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned /*flags*/) {
  emulator::defer(stream, [point = *event] { emulator::run_until(point); });
  return cudaSuccess;
}
