// A row here is one float that counts its uses. `make thread-sanitize` runs these tests too.
#include "cache/row_cache.h"

#include <gtest/gtest.h>
#include <unistd.h>

#include <filesystem>
#include <map>
#include <random>
#include <thread>

#include "backends.h"
#include "cache/memory_store.h"
#include "thread_runtime.h"

namespace tbe::cache {
namespace {

using namespace store;

constexpr int64_t kRows = std::numeric_limits<int64_t>::max();

std::unique_ptr<Store> make_memory_store() {
  const MemoryPoolSpec pool = {100'000, sizeof(float), {{{nullptr, sizeof(float), 0}}}, false};
  return std::make_unique<MemoryStore>(TablePools{{kRows, kRows}, {0, 0}}, std::vector{pool});
}

// Ids for two tables, half each, as one bag per table.
struct Bags {
  std::vector<int64_t> ids;
  std::vector<int64_t> offsets = {0, size() / 2, size()};

  [[nodiscard]] int64_t size() const { return static_cast<int64_t>(ids.size()); }
  [[nodiscard]] Request request() const {
    return {{ids.data(), size()}, {offsets.data(), 3}, {0, 1}, {}};
  }
};

class Counters {
 public:
  Counters(std::shared_ptr<RowSource> source, int64_t capacity, int64_t limit)
      : slots_(limit), cache(spec(capacity, limit), std::move(source), runtime_) {}

  std::shared_ptr<Lease> forward(const Bags& bags) {
    auto lease = cache.acquire(bags.request());
    cache.use(*lease, {1, 1});
    return lease;
  }

  void backward(const Bags& bags, std::shared_ptr<Lease> lease) {
    if (!cache.is_current(*lease)) lease = forward(bags);
    for (int64_t i = 0; i < bags.size(); ++i) {
      float& expected = expected_[{i < bags.offsets[1] ? 0 : 1, bags.ids[i]}];
      ASSERT_EQ(slots_[lease->indices[i]]++, expected++) << "id " << bags.ids[i];
    }
  }

  void expect_all_in(RowSource& source) {
    Keys keys;
    for (const auto& [key, count] : expected_) keys.add(key.first, key.second);
    Rows rows(keys, sizeof(float));
    ASSERT_EQ(source.read(rows), std::vector<uint8_t>(keys.size(), 1));
    size_t i = 0;
    for (const auto& [key, count] : expected_) {
      ASSERT_EQ(*reinterpret_cast<float*>(rows.row(i++)), count) << "id " << key.second;
    }
  }

 private:
  CacheSpec spec(int64_t capacity, int64_t limit) {
    const Columns columns = {{{reinterpret_cast<char*>(slots_.data()), sizeof(float), 0}}};
    const Initializer zero = {0, 1, DType::kFloat32, 0, 0, std::string(sizeof(float), '\0')};
    const auto copy = [this](const SlotCopy& rows) {
      return backend_for_cpu_tensors().copy_slots(rows, runtime_);
    };
    return {{{kRows, kRows}, {0, 0}},
            {{capacity, limit, sizeof(float), {columns, nullptr, copy}}},
            capacity % 2 == 1,
            {zero, zero}};
  }

  test::ThreadRuntime runtime_{3};
  std::vector<float> slots_;
  std::map<std::pair<int32_t, int64_t>, float> expected_;

 public:
  RowCache cache;
};

// Prefetches two batches ahead, keeps two awaiting their backward, and drops leases on another
// thread while the cache works.
void train_at_random(Store& store, Counters& counters) {
  std::mt19937_64 random(0);
  std::vector<Bags> batches;
  for (int step = 0; step < 42; ++step) {
    std::vector<int64_t> ids(5000);
    for (int64_t& id : ids) id = static_cast<int64_t>(random() % (1 + random() % 20000)) << 40;
    batches.push_back({ids});
  }
  std::shared_ptr<Lease> previous;
  for (size_t step = 0; step + 2 < batches.size(); ++step) {
    std::thread dropper([dropped = counters.cache.acquire(batches[step / 2].request())] {});
    if (random() % 4 != 0) counters.cache.prefetch(batches[step + 2].request());
    const auto lease = counters.forward(batches[step]);
    dropper.join();
    if (random() % 8 == 0) counters.cache.write_back();
    if (previous) counters.backward(batches[step - 1], previous);
    previous = lease;
  }
  counters.cache.write_back();
  EXPECT_GT(counters.cache.stats().evictions, 20000);
  EXPECT_GT(counters.cache.stats().rows_read, 10000);
  counters.expect_all_in(store);
}

TEST(RowCache, LosesNoUpdateOverTheStoreInMemory) {
  for (const int64_t capacity : {0, 3001, 12000}) {
    const std::shared_ptr<Store> store = make_memory_store();
    Counters counters(store, capacity, 16000);
    train_at_random(*store, counters);
  }
}

TEST(RowCache, LosesNoUpdateOverRocksDb) {
  const auto directory = testing::TempDir() + "tbe_store_test_" + std::to_string(getpid());
  if (!was_built_with_rocksdb()) {
    EXPECT_THROW(open_rocksdb_store(directory, Access::kReadWrite), std::runtime_error);
    return;
  }
  const std::shared_ptr<Store> store = open_rocksdb_store(directory, Access::kReadWrite);
  Counters counters(store, 3000, 16000);
  train_at_random(*store, counters);
  const uint64_t commit = store->commit("done");
  store->close();
  const auto reopened = open_rocksdb_store(directory, Access::kReadOnly);
  EXPECT_EQ(reopened->go_to(commit), "done");
  counters.expect_all_in(*reopened);
  std::filesystem::remove_all(directory);
}

TEST(RowCache, SaysHowManySlotsItLacksAndStaysUsable) {
  Counters counters(make_memory_store(), 2, 6);
  const Bags other = {{1, 2, 1, 2}};
  auto lease = counters.forward(other);
  const Bags large = {{2, 3, 3, 4, 5, 6}};
  try {
    counters.forward(large);
    FAIL() << "eight rows went into six slots";
  } catch (const CacheFull& error) {
    EXPECT_EQ(error.slots_needed, 8);
  }
  counters.backward(other, std::move(lease));
  counters.backward(large, counters.forward(large));
}

TEST(RowCache, PrefetchesGiveWayToALookup) {
  Counters counters(make_memory_store(), 4, 4);
  const Bags first = {{1, 2, 3, 4}};
  const Bags second = {{5, 6, 7, 8}};
  counters.cache.prefetch(first.request());
  counters.cache.prefetch(second.request());
  EXPECT_EQ(counters.cache.stats().misses, 4);
  counters.backward(second, counters.forward(second));
  EXPECT_EQ(counters.cache.stats().pinned_rows, 0);
}

// Has no rows, reads when it is let, and cannot write.
struct StubbornSource final : RowSource {
  std::shared_future<void> may_read;

  std::vector<uint8_t> read(Rows& rows) override {
    if (may_read.valid()) may_read.wait();
    return std::vector<uint8_t>(rows.size());
  }

  void write(const Rows& /*rows*/) override { throw StoreError("full"); }
};

TEST(RowCache, ServesCachedRowsWhileAPrefetchReads) {
  const auto source = std::make_shared<StubbornSource>();
  Counters counters(source, 8, 8);
  const Bags now = {{1, 2}};
  const Bags later = {{1, 3}};
  counters.backward(now, counters.forward(now));
  std::promise<void> permission;
  source->may_read = permission.get_future().share();
  counters.cache.prefetch(later.request());
  counters.backward(now, counters.forward(now));
  permission.set_value();
  counters.backward(later, counters.forward(later));
}

TEST(RowCache, KeepsFailingWhileWritesFail) {
  Counters counters(std::make_shared<StubbornSource>(), 2, 2);
  counters.forward({{1, 2}});
  counters.forward({{3, 4}});
  EXPECT_THROW(counters.cache.write_back(), StoreError);
  EXPECT_THROW(counters.forward({{3, 4}}), StoreError);
}

struct SometimesFull final : RowSource {
  std::vector<uint8_t> read(Rows& rows) override { return store->read(rows); }

  void write(const Rows& rows) override {
    if (++writes % 7 < 2) throw StoreError("full");
    store->write(rows);
  }

  std::unique_ptr<Store> store = make_memory_store();
  int writes = 0;
};

TEST(RowCache, LosesNoUpdateWhenFailedCallsAreTriedAgain) {
  const auto source = std::make_shared<SometimesFull>();
  Counters counters(source, 4, 4);
  int failures = 0;
  const auto until_it_works = [&](const std::function<void()>& call) {
    for (;; ++failures) {
      try {
        call();
        return;
      } catch (const StoreError&) {
        continue;
      }
    }
  };
  for (int64_t step = 0; step < 500; ++step) {
    const Bags bags = {{step % 5, step % 3}};
    until_it_works([&] { counters.backward(bags, counters.forward(bags)); });
    if (step % 10 == 9) until_it_works([&] { counters.cache.write_back(); });
  }
  EXPECT_GT(failures, 0);
  counters.expect_all_in(*source->store);
}

}  // namespace
}  // namespace tbe::cache
