#include <set>

#include "emulator/streams.h"
#include "fixture.h"

namespace tbe::emulator {
namespace {

using testing::ElementsAre;

class Streams : public EmulatorTest {
 protected:
  Streams() {
    cudaStreamCreateWithPriority(&writer_, cudaStreamNonBlocking, 0);
    cudaStreamCreateWithPriority(&reader_, cudaStreamNonBlocking, 0);
    cudaEventCreateWithFlags(&event_, cudaEventDisableTiming);
  }

  ~Streams() override { cudaEventDestroy(event_); }

  // What one stream reads of a value that another sets to 1 and, after an event, to 2.
  std::set<int> values_read(bool waits) {
    std::set<int> values;
    for (int trial = 0; trial < 100; ++trial) {
      int value = 0;
      detail::enqueue(writer_, [&] { value = 1; });
      cudaEventRecord(event_, writer_);
      if (waits) cudaStreamWaitEvent(reader_, event_, 0);
      detail::enqueue(writer_, [&] { value = 2; });
      cudaEventRecord(event_, writer_);
      detail::enqueue(reader_, [&] { values.insert(value); });
      cudaStreamSynchronize(reader_);
      cudaStreamSynchronize(writer_);
    }
    return values;
  }

  cudaStream_t writer_ = nullptr;
  cudaStream_t reader_ = nullptr;
  cudaEvent_t event_ = nullptr;
};

TEST_F(Streams, AWaitCoversTheWorkBeforeTheRecordAndNoMore) {
  EXPECT_THAT(values_read(true), ElementsAre(1, 2));
}

TEST_F(Streams, AMissingWaitGivesAStaleValue) {
  EXPECT_THAT(values_read(false), ElementsAre(0, 1, 2));
}

TEST_F(Streams, WorkIsPendingUntilSomethingDependsOnIt) {
  defer(writer_, [] {});
  cudaEventRecord(event_, writer_);
  defer(writer_, [] {});
  EXPECT_EQ(pending_work(), 2);
  cudaEventSynchronize(event_);
  EXPECT_EQ(pending_work(), 1);
  finish(writer_);
  EXPECT_EQ(pending_work(), 0);
}

TEST_F(Streams, AFaultDropsTheWorkBehindIt) {
  defer(writer_, [] { throw Fault("planted"); });
  defer(reader_, [] { FAIL(); });
  EXPECT_THROW(finish(writer_), Fault);
  finish(reader_);
  EXPECT_EQ(pending_work(), 0);
}

}  // namespace
}  // namespace tbe::emulator
