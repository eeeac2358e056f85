// The cache of core/device_cache.h: the order of its kernels, and the stream that they run on.
#include "bounds.cuh"
#include "cache_rows.cuh"
#include "cache_ways.cuh"
#include "calls.cuh"
#include "side_work.cuh"

namespace tbe::cuda {
namespace {

class Fetch {
 public:
  Fetch(const DeviceCache& cache, const Batch& batch, int64_t* indices)
      : ids(cache, batch, indices, scratch) {
    scratch.reserve(ids.rows().most_rows, &moves_);
  }

  void bring_in_rows(const Stream& stream, const DeviceCache& cache, bool is_lookup) {
    ids.list_rows(stream, is_lookup);
    assign_ways(stream, cache, ids, moves_, is_lookup);
    load_rows(stream, cache.slots, ids, moves_, is_lookup);
  }

  Scratch scratch;
  CacheIds ids;

 private:
  int64_t* moves_ = nullptr;
};

struct Prefetch final : StartedWork {
  Prefetch(const Stream& stream, const DeviceCache& cache, const Batch& batch)
      : fetch(cache, batch, nullptr), side(stream, SideWork::Urgency::kLow) {}

  Fetch fetch;
  SideWork side;  // last, so that it is joined before the scratch is released
};

class Calls final : public DeviceCacheCalls {
 public:
  void acquire(const DeviceCache& cache, const Batch& batch, const BoundsCheck& check,
               const BatchInSlots& result, Runtime& runtime) const override {
    const Stream stream(runtime);
    Fetch fetch(cache, batch, result.indices);
    BoundsChecker checker(check, batch, fetch.scratch);
    FaultTally* unreported = nullptr;
    if (result.stays_bad) fetch.scratch.upload(std::vector<FaultTally>(1), &unreported);
    fetch.scratch.allocate(stream);

    FaultTally* const tally = checker.tally() != nullptr ? checker.tally() : unreported;
    fetch.ids.read(stream, fetch.scratch, tally);
    empty_overflow(stream, cache.slots, fetch.ids, checker.report());
    checker.finish(stream);
    fetch.bring_in_rows(stream, cache, true);
    fetch.ids.write_batch(stream, result, tally);
  }

  std::unique_ptr<StartedWork> prefetch(const DeviceCache& cache, const Batch& batch,
                                        Runtime& runtime) const override {
    const Stream stream(runtime);
    auto work = std::make_unique<Prefetch>(stream, cache, batch);
    Fetch& fetch = work->fetch;
    fetch.scratch.allocate(stream);

    // The side stream does not touch the caller's ids, which may be reused at once.
    fetch.ids.read(stream, fetch.scratch, nullptr);
    fetch.bring_in_rows(stream.on(work->side.fork()), cache, false);
    work->side.end();
    return work;
  }

  void flush(const DeviceCache& cache, Runtime& runtime) const override {
    const Stream stream(runtime);
    Scratch scratch;
    const CachedTable* tables = nullptr;
    scratch.upload(cache.tables, &tables);
    scratch.allocate(stream);
    send_uploads(stream, scratch);
    empty_all_slots(stream, cache.slots, tables);
  }
};

}  // namespace

const DeviceCacheCalls& device_cache_calls() {
  static const Calls instance;
  return instance;
}

}  // namespace tbe::cuda
