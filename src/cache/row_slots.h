// Puts the rows of a batch into slots, where the kernels can reach them. RowCache copies them
// there, and for DirectSlots they are there already.
#pragma once

#include "cache/initializer.h"
#include "cache/slot_map.h"
#include "cache/usage.h"
#include "store/store.h"

namespace tbe::cache {

using store::Rows;
using store::Store;

// More rows are needed at once than a pool has slots. Nothing has changed.
class TBE_EXPORT CacheFull : public std::runtime_error {
 public:
  CacheFull(int32_t pool, int64_t slots_needed)
      : std::runtime_error("the cache is full"), pool(pool), slots_needed(slots_needed) {}

  int32_t pool;
  int64_t slots_needed;
};

struct CacheStats {
  int64_t lookups = 0;
  int64_t misses = 0;  // rows brought in
  int64_t evictions = 0;
  int64_t rows_read = 0;
  int64_t bytes_read = 0;
  int64_t rows_written = 0;
  int64_t bytes_written = 0;
  int64_t cached_rows = 0;
  int64_t pinned_rows = 0;
};

// One caller at a time.
class TBE_EXPORT RowSlots {
 public:
  // `initializers` has an entry per table, or none if all rows exist.
  explicit RowSlots(std::vector<Initializer> initializers)
      : initializers_(std::move(initializers)) {}
  virtual ~RowSlots() = default;

  // Brings in the batch's rows, and waits for them. A row that does not exist gets its first value.
  virtual std::shared_ptr<Lease> acquire(const Request& request) = 0;

  // A hint that this batch will be acquired.
  virtual void prefetch(const Request& request) = 0;

  // Counts a use of the rows, and marks those of the `written` tables as changed. `written` has a
  // flag per table, or none.
  virtual void use(const Lease& lease, const std::vector<uint8_t>& written) = 0;

  // If not, the rows must be acquired and marked again before they are changed.
  [[nodiscard]] bool is_current(const Lease& lease) const {
    return lease.generation == generation_;
  }

  // These leave nothing running, so the caller may then use the store itself.

  // Rows of one table that has slots, without bringing them in.
  virtual std::shared_ptr<Rows> read(int32_t table, const std::vector<int64_t>& ids) = 0;
  virtual void write(int32_t table, const std::shared_ptr<Rows>& rows) = 0;
  virtual void erase(int32_t table, const std::vector<int64_t>& ids, Store& store) = 0;

  // Sends all changed rows to the store.
  virtual void write_back() = 0;

  // Drops all that the store does not have.
  virtual void discard_all() = 0;

  // To be called after discard_all().
  virtual void set_initializers(std::vector<Initializer> initializers) {
    initializers_ = std::move(initializers);
  }

  virtual void wait() = 0;
  virtual CacheStats stats() = 0;

  // The rest is for the UsageTracker of hashed tables.

  [[nodiscard]] virtual const SlotMap& map() const = 0;
  [[nodiscard]] const Initializer& initializer(int32_t table) const { return initializers_[table]; }

  // By slot, on the host. It may move when rows are acquired.
  [[nodiscard]] virtual Usage* usage(int32_t pool) = 0;

  // Gives these slots of a leased table the first values of their ids, and no usage.
  virtual void reset(int32_t table, const Slots& slots, const host::Team& team) = 0;

  // Rows have come or gone, so no lease is current any longer.
  virtual void outdate_leases() { ++generation_; }

 protected:
  std::vector<Initializer> initializers_;
  uint64_t generation_ = 0;
};

}  // namespace tbe::cache
