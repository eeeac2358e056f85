#include "side_work.cuh"

#include <map>
#include <mutex>
#include <tuple>

namespace tbe::cuda {
namespace {

// Each stream has side streams of its own, since a stream that joins a graph capture stays in it
// until the capture ends. They are never destroyed, like torch's streams.
cudaStream_t side_stream_of(const Stream& stream, SideWork::Urgency urgency) {
  static std::mutex mutex;
  static auto* const streams =
      new std::map<std::tuple<int, cudaStream_t, SideWork::Urgency>, cudaStream_t>;
  const std::scoped_lock lock(mutex);
  cudaStream_t& side = (*streams)[{stream.device(), stream.handle(), urgency}];
  if (side == nullptr) {
    const RelaxedCapture first_lookup_may_be_captured;
    int least = 0;
    int greatest = 0;
    check(cudaDeviceGetStreamPriorityRange(&least, &greatest), "read the streams' priorities");
    // With the usual priority, a sort's blocks would wait until those of a large kernel had all
    // started.
    const int priority = urgency == SideWork::Urgency::kHigh ? greatest : least;
    check(cudaStreamCreateWithPriority(&side, cudaStreamNonBlocking, priority), "create a stream");
  }
  return side;
}

}  // namespace

SideWork::SideWork(const Stream& caller, Urgency urgency)
    : device_(caller.device()),
      caller_(caller.handle()),
      is_captured_(caller.is_capturing()),
      side_(side_stream_of(caller, urgency)) {
  check(cudaEventCreateWithFlags(&event_, cudaEventDisableTiming), "create an event");
}

// This runs whenever an output is dropped: on any thread, perhaps in a forked child or after the
// runtime has shut down. So errors are ignored.
SideWork::~SideWork() {
  if (is_forked_ && cudaSetDevice(device_) == cudaSuccess) {
    if (!has_ended_) cudaEventRecord(event_, side_);
    cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    cudaStreamIsCapturing(caller_, &status);
    if (is_captured_ || status == cudaStreamCaptureStatusNone) {
      cudaStreamWaitEvent(caller_, event_, 0);
    } else {  // a capture has begun since, which may not depend on earlier work
      const RelaxedCapture relaxed;
      cudaEventSynchronize(event_);
    }
  }
  cudaEventDestroy(event_);
}

cudaStream_t SideWork::fork() {
  check(cudaEventRecord(event_, caller_), "record an event");
  check(cudaStreamWaitEvent(side_, event_, 0), "order two streams");
  is_forked_ = true;
  return side_;
}

void SideWork::end() {
  check(cudaEventRecord(event_, side_), "record an event");
  has_ended_ = true;
  if (is_captured_) join();
}

bool SideWork::can_join(const Stream& stream) const {
  return stream.device() == device_ && stream.handle() == caller_ &&
         stream.is_capturing() == is_captured_;
}

void SideWork::join() {
  if (!is_forked_) return;
  check(cudaStreamWaitEvent(caller_, event_, 0), "order two streams");
  is_forked_ = false;
}

}  // namespace tbe::cuda
