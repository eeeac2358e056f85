// Leases the slots of a MemoryStore themselves, so that no row is copied.
#pragma once

#include "cache/memory_store.h"
#include "cache/row_slots.h"

namespace tbe::cache {

// An id without a row needs a slot too, to be read from. That slot is provisional: unless a row
// comes into being in it, it is freed once no lease has it.
class TBE_EXPORT DirectSlots final : public RowSlots {
 public:
  // The new slots of `unfilled_tables` are left for reset(), since few of their ids may be
  // admitted. `runtime` lends its threads, and outlives this.
  DirectSlots(std::shared_ptr<MemoryStore> store, std::vector<Initializer> initializers,
              const std::vector<int32_t>& unfilled_tables, Runtime& runtime);

  std::shared_ptr<Lease> acquire(const Request& request) override;
  void prefetch(const Request& /*request*/) override {}
  void use(const Lease& lease, const std::vector<uint8_t>& written) override;
  std::shared_ptr<Rows> read(int32_t table, const std::vector<int64_t>& ids) override;
  void write(int32_t table, const std::shared_ptr<Rows>& rows) override;
  void erase(int32_t table, const std::vector<int64_t>& ids, Store& store) override;
  void write_back() override {}
  void discard_all() override { cancel_leases(); }
  void wait() override {}
  CacheStats stats() override;
  [[nodiscard]] const SlotMap& map() const override { return store_->map(); }
  [[nodiscard]] Usage* usage(int32_t pool) override { return store_->usage(pool); }
  void reset(int32_t table, const Slots& slots, const host::Team& team) override;
  void outdate_leases() override;

 private:
  // Some slots of one table that were taken for one lease.
  struct NewSlots {
    std::weak_ptr<const Lease> lease;
    int32_t table;
    Slots slots;
  };

  void add_missing(const std::shared_ptr<Lease>& lease, const Request& request);
  void fill(int32_t table, const int32_t* slots, size_t count) const;
  void free_unused_slots();
  [[nodiscard]] std::vector<std::shared_ptr<const Lease>> live_leases() const;
  void mark_slots(const std::vector<std::shared_ptr<const Lease>>& leases, bool mark);
  void cancel_leases();

  std::shared_ptr<MemoryStore> store_;
  std::vector<bool> is_unfilled_;  // by table
  Runtime& runtime_;
  std::vector<std::weak_ptr<const Lease>> leases_;
  std::vector<NewSlots> provisional_;
  int64_t new_slots_ = 0;                     // since any were last freed
  std::vector<std::vector<bool>> is_leased_;  // by pool and slot; all false between calls
  CacheStats stats_;
};

}  // namespace tbe::cache
