// A store in host memory, which is a SlotMap over arrays. It ends with its process, so it has no
// commits. The arrays never move, so on the CPU the kernels can work on them: see DirectSlots.
#pragma once

#include <map>

#include "cache/slot_map.h"
#include "cache/usage.h"
#include "store/store.h"

namespace tbe::cache {

struct MemoryPoolSpec {
  int64_t limit;  // slots that have addresses
  size_t row_bytes;
  Columns columns;  // without their bases; the weights come first
  bool has_usage;   // whether a packed row ends with one
};

class TBE_EXPORT MemoryStore final : public store::Store {
 public:
  using Array = std::shared_ptr<host::ReservedMemory>;

  // Every slot has a usage. In a table that is not hashed, its stamp only says if there is a row.
  static constexpr int64_t kHasRowStamp = 1;

  MemoryStore(TablePools tables, std::vector<MemoryPoolSpec> pools);

  std::vector<uint8_t> read(store::Rows& rows) override;
  void write(const store::Rows& rows) override;
  void erase(const Keys& keys) override;
  std::vector<int64_t> list(int32_t table, uint64_t& cursor, size_t limit) override;
  std::unique_ptr<Store> make_draft() override;
  void swap_rows(Store& draft) override;
  void close() override;

  // The rest is for those who work on the slots themselves. swap_rows() replaces all of it.

  [[nodiscard]] SlotMap& map() { return map_; }
  [[nodiscard]] const std::vector<MemoryPoolSpec>& specs() const { return specs_; }
  [[nodiscard]] const Columns& columns(int32_t pool) const { return pools_[pool].columns; }
  [[nodiscard]] int64_t* ids(int32_t pool) const { return pools_[pool].ids; }
  [[nodiscard]] Usage* usage(int32_t pool) const { return pools_[pool].usage; }

  // One for each column, and then those of the ids and the usage.
  [[nodiscard]] const std::vector<Array>& arrays(int32_t pool) const { return pools_[pool].arrays; }

  // Prepares the arrays for so many more rows, which must be within the pool's limit.
  void make_room(int32_t pool, int64_t rows);

  // Frees slots whose rows are gone. It looks at a few slots for each row that has been added since
  // the last call, so it never pauses, and at most about an eighth of the slots wait to be freed.
  void reclaim(const host::Team& team = {});

 private:
  struct Pool {
    std::vector<Array> arrays;
    Columns columns;
    int64_t* ids = nullptr;
    Usage* usage = nullptr;
    int64_t hand = 0;   // the slot that reclaim() looks at next
    int64_t added = 0;  // rows since its last call
  };

  [[nodiscard]] int64_t horizon_of(int32_t table) const;
  void reclaim(int32_t pool, int64_t added, const host::Team& team);

  TablePools tables_;
  std::vector<MemoryPoolSpec> specs_;
  SlotMap map_;
  std::vector<Pool> pools_;
  std::map<int32_t, Slots> listings_;  // the ascending slots of each table that is being listed
};

}  // namespace tbe::cache
