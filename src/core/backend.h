// What a back end computes, and what it may ask of the framework that calls it.
#pragma once

#include <functional>
#include <limits>
#include <memory>
#include <optional>
#include <string>

#include "core/device_cache.h"
#include "core/faults.h"
#include "core/features.h"
#include "core/messages.h"
#include "core/pending_decay.h"
#include "core/slot_copy.h"
#include "core/update.h"

namespace tbe {

// Lives for one call into a back end.
class TBE_EXPORT Runtime {
 public:
  virtual ~Runtime() = default;

  [[nodiscard]] virtual int thread_count() const = 0;

  // Calls work(0) to work(workers - 1), side by side or one after another, and waits.
  virtual void run_workers(int workers, const std::function<void(int)>& work) = 0;

  [[nodiscard]] virtual int device_index() const = 0;
  [[nodiscard]] virtual void* stream() const = 0;

  // Device memory aligned to 64 bytes. Work that is queued on the stream may still use it after
  // it is dropped; work on another stream may not.
  virtual std::shared_ptr<void> allocate_scratch(size_t bytes) = 0;

  virtual void warn(const std::string& message) = 0;
};

struct BoundsCheck {
  BoundsMode mode = BoundsMode::kIgnore;
  int64_t* counter = nullptr;  // for kWarn, in the back end's memory; leaving 0 gives the warning
};

// Under global weight decay, rows are read with the decay that they are owed.
struct ReadOptions {
  GlobalDecayOptions global_decay;
  Clock clock;
};

// A copy of the learning rate, which an update must find as it was at the lookup.
struct SavedRate {
  const double* current = nullptr;
  double* copy = nullptr;
};

// Work that may still run beside the caller's stream. Dropping it makes that stream wait for it,
// but not the host. Like a call, its destructor may make its device the current one.
class TBE_EXPORT StartedWork {
 public:
  virtual ~StartedWork() = default;
};

// A back end's record of ids that it has grouped by row, or is grouping, ahead of their update.
class TBE_EXPORT Grouping : public StartedWork {};

// The calls of a cache whose index lies on the device. None of them waits for it, except under
// BoundsMode::kFatal. `batch` has the tables' own sizes.
class TBE_EXPORT DeviceCacheCalls {
 public:
  virtual ~DeviceCacheCalls() = default;

  // Brings in all rows of the batch. That ends the hold of any earlier lookup on the overflow.
  virtual void acquire(const DeviceCache& cache, const Batch& batch, const BoundsCheck& check,
                       const BatchInSlots& result, Runtime& runtime) const = 0;

  // Starts to bring in the rows for which there are ways to spare. Only other prefetches from this
  // stream, and work on pinned rows, may come before the result is dropped.
  virtual std::unique_ptr<StartedWork> prefetch(const DeviceCache& cache, const Batch& batch,
                                                Runtime& runtime) const = 0;

  // Writes back every changed row, and empties the cache.
  virtual void flush(const DeviceCache& cache, Runtime& runtime) const = 0;
};

constexpr float kNoClipping = std::numeric_limits<float>::infinity();

// For each distinct row, table after table and ascending: its summed gradient, `dim` values, and
// the entries that say which row it is.
struct SparseGradient {
  int64_t* entries = nullptr;
  float* values = nullptr;
};

// An amount of both, or a position in both.
struct GradientSize {
  int64_t entries = 0;
  int64_t values = 0;

  TBE_INLINE GradientSize operator+(const GradientSize& other) const {
    return {entries + other.entries, values + other.values};
  }
};

struct SparseGradientOptions {
  // A row's entries are consecutive numbers. By default it has one, its own number.
  struct Placement {
    int64_t first_entry = 0;
    int32_t entries_between_rows = 1;
    int32_t entries_per_row = 1;
  };

  std::vector<Placement> placements;                     // by table
  int32_t width;                                         // divides the trainable tables' dims
  std::function<SparseGradient(GradientSize)> allocate;  // called once
  int64_t* entry_counts = nullptr;  // if given, in the back end's memory: gets a count per table
  std::optional<GradientSize> known_size = {};  // saves a GPU's wait for it; it must be right
};

// A batch's ids as every call reads them. An id that reads no row is padding.
struct RepairedIds {
  int64_t* indices;
  int64_t* offsets;
};

// Bad indices and offsets are repaired alike in every call; only `lookup`, `repair` and
// `bucketize` report them. In the calls of a backward, `batch.output` is the gradient of the
// output.
class TBE_EXPORT Backend {
 public:
  virtual ~Backend() = default;

  virtual void lookup(const Batch& batch, const ReadOptions& read, const BoundsCheck& check,
                      Runtime& runtime) const = 0;

  // A lookup whose update will follow, so `batch.tables` include the states. The result may be
  // given as `batch.grouping` to calls with the same tables and ids. It is null if the back end
  // gains nothing from an early start.
  virtual std::unique_ptr<Grouping> lookup_and_group(const Batch& batch, const ReadOptions& read,
                                                     const BoundsCheck& check,
                                                     const SavedRate& rate,
                                                     Runtime& runtime) const {
    lookup(batch, read, check, runtime);
    *rate.copy = *rate.current;
    return nullptr;
  }

  // Updates each distinct row of the trainable tables once, and advances the clock.
  virtual void update(const Batch& batch, float max_gradient, const UpdateOptions& options,
                      Runtime& runtime) const = 0;

  virtual void sparse_gradient(const Batch& batch, float max_gradient,
                               const SparseGradientOptions& options, Runtime& runtime) const = 0;

  // To report faults, it waits for the device.
  virtual Faults repair(const Batch& batch, bool reports_faults, const RepairedIds& result,
                        Runtime& runtime) const = 0;

  virtual void pack_features(const std::vector<FeatureIds>& features, Runtime& runtime) const = 0;

  // The next four serve the exchange between ranks. None of them waits for the device.
  virtual void bucketize(const Batch& batch, const Bucketing& bucketing, const Buckets& result,
                         Runtime& runtime) const = 0;

  virtual void copy_words(const std::vector<WordCopy>& copies, Runtime& runtime) const = 0;

  // Sets each output row to the sum, or the mean, of its parts.
  virtual void unpack_outputs(const OutputParts& parts, Runtime& runtime) const = 0;

  // The gradient of that. It is multiplied by `factor` before it is clipped.
  virtual void pack_gradients(const OutputParts& parts, float factor, Runtime& runtime) const = 0;

  // Afterwards the rows that were owed decay count as updated in the last step.
  virtual void apply_decay(const PendingDecay& pending, Runtime& runtime) const = 0;

  // It never waits for the device.
  virtual SlotCopy::Finish copy_slots(const SlotCopy& copy, Runtime& runtime) const = 0;

  // Null for the CPU, which loses nothing by picking the slots itself.
  [[nodiscard]] virtual const DeviceCacheCalls* device_cache() const { return nullptr; }

  // Waits for the device, and throws the error that BoundsMode::kRaise has left for a later call.
  // `weights` is the first row of the first table of the lookups in question.
  virtual void raise_late_error(const void* /*weights*/, Runtime& /*runtime*/) const {}

  // Where the kernels of that device reach this host memory; null if they cannot.
  [[nodiscard]] virtual void* address_of_host_memory(void* memory, Runtime& /*runtime*/) const {
    return memory;
  }

  // Writes one float per id. `wanted` has a flag per feature, in the back end's memory, or is null.
  virtual void sample_weight_gradient(const Batch& batch, float max_gradient,
                                      const ReadOptions& read, const bool* wanted, float* gradient,
                                      Runtime& runtime) const = 0;
};

}  // namespace tbe
