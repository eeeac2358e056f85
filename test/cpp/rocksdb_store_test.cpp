// The store on disk, at sizes where it has partitions and merges them.
#include <gtest/gtest.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <filesystem>
#include <fstream>
#include <map>
#include <numeric>
#include <random>
#include <thread>

#include "store/row_key.h"
#include "store/store.h"

// RocksDB is not compiled with ThreadSanitizer, which therefore misses its atomic reference counts,
// and takes the freeing of a merged file for a race with the file's last reader.
// NOLINTNEXTLINE(bugprone-reserved-identifier)
extern "C" TBE_EXPORT const char* __tsan_default_suppressions() { return "race:librocksdb.so"; }

namespace tbe::store {
namespace {

namespace fs = std::filesystem;

constexpr size_t kRowBytes = 4096;
constexpr int64_t kRowsPerMiB = 256;

using Ids = std::vector<int64_t>;
using Stamps = std::map<int64_t, int64_t>;  // by id

Ids range(int64_t begin, int64_t end) {
  Ids ids(end - begin);
  std::iota(ids.begin(), ids.end(), begin);
  return ids;
}

Keys keys_of(const Ids& ids, int32_t table) { return {std::vector(ids.size(), table), ids}; }

// A row begins with its id and ends with its stamp.
void write(Store& store, const Ids& ids, int64_t stamp, int32_t table = 0) {
  Rows rows(keys_of(ids, table), kRowBytes);
  std::memset(rows.row(0), 0, rows.bytes());
  for (size_t i = 0; i < ids.size(); ++i) {
    std::memcpy(rows.row(i), &ids[i], sizeof(int64_t));
    std::memcpy(rows.row(i + 1) - sizeof stamp, &stamp, sizeof stamp);
  }
  store.write(rows);
}

Stamps read(Store& store, const Ids& ids, int32_t table = 0) {
  Rows rows(keys_of(ids, table), kRowBytes);
  const std::vector<uint8_t> found = store.read(rows);
  Stamps stamps;
  for (size_t i = 0; i < ids.size(); ++i) {
    if (found[i] == 0) continue;
    EXPECT_EQ(std::memcmp(rows.row(i), &ids[i], sizeof(int64_t)), 0) << "id " << ids[i];
    std::memcpy(&stamps[ids[i]], rows.row(i + 1) - sizeof(int64_t), sizeof(int64_t));
  }
  return stamps;
}

Ids list(Store& store, int32_t table = 0) {
  Ids ids;
  uint64_t cursor = 0;
  for (Ids some; !(some = store.list(table, cursor, 3001)).empty();) {
    ids.insert(ids.end(), some.begin(), some.end());
  }
  std::sort(ids.begin(), ids.end());
  return ids;
}

Stamps all_with(const Ids& ids, int64_t stamp) {
  Stamps stamps;
  for (const int64_t id : ids) stamps[id] = stamp;
  return stamps;
}

void flush(Store& store) { store.keep_only(store.commit("")); }

// Stands in for a full disk: both fail a write.
class FilesLimitedTo {
 public:
  explicit FilesLimitedTo(rlim_t bytes) {
    static_cast<void>(std::signal(SIGXFSZ, SIG_IGN));
    getrlimit(RLIMIT_FSIZE, &before_);
    const rlimit limit = {bytes, before_.rlim_max};
    setrlimit(RLIMIT_FSIZE, &limit);
  }

  ~FilesLimitedTo() { setrlimit(RLIMIT_FSIZE, &before_); }

 private:
  rlimit before_ = {};
};

class StoreOnDisk : public testing::Test {
 protected:
  void SetUp() override { store = open_rocksdb_store(directory, Access::kReadWrite); }

  void TearDown() override {
    store.reset();
    fs::remove_all(directory);
  }

  void reopen() {
    store.reset();
    store = open_rocksdb_store(directory, Access::kReadWrite);
    store->go_to(store->commits().front());
  }

  // Of the last flush. The working copy may hold as much again, and a merge an eighth.
  [[nodiscard]] double flushed_rows() const {
    uintmax_t bytes = 0;
    for (const auto& file : fs::directory_iterator(last_flush())) {
      if (file.path().extension() == ".sst") bytes += file.file_size();
    }
    return static_cast<double>(bytes) / kRowBytes;
  }

  [[nodiscard]] fs::path last_flush() const {
    return directory / ("tbe-flush-" + std::to_string(store->commits().front()));
  }

  const fs::path directory = testing::TempDir() + "tbe_on_disk_" + std::to_string(getpid());
  std::unique_ptr<Store> store;
};

// `make thread-sanitize` runs this one too: it reads while runs are written and merged.
TEST_F(StoreOnDisk, HasTheLatestRowsWhereverTheyLie) {
  std::mt19937_64 random(0);
  Ids every_id = range(0, 160 * kRowsPerMiB);  // more than the write buffers hold
  for (int64_t& id : every_id) id = id % 2 == 0 ? id : static_cast<int64_t>(random());
  const auto some_ids = [&](size_t count) {
    Ids ids(count);
    for (int64_t& id : ids) id = every_id[random() % every_id.size()];
    return ids;
  };
  Stamps expected;
  const auto expect_right = [&](const Ids& ids) {
    Stamps wanted;
    for (const int64_t id : ids) {
      if (const auto row = expected.find(id); row != expected.end()) wanted.insert(*row);
    }
    EXPECT_EQ(read(*store, ids, 1), wanted);
    Ids existing;
    for (const auto& [id, stamp] : expected) existing.push_back(id);
    EXPECT_EQ(list(*store, 1), existing);
  };

  write(*store, {7, -2}, 0, 2);
  for (int64_t step = 0; step < 16; ++step) {
    const Ids written = some_ids(step < 2 ? 1000 : 5000);
    write(*store, written, step, 1);
    for (const int64_t id : written) expected[id] = step;
    const Ids erased = some_ids(300);
    store->erase(keys_of(erased, 1));
    for (const int64_t id : erased) expected.erase(id);
    if (step < 2) flush(*store);
    if (step % 3 == 1) expect_right(some_ids(3000));
  }
  flush(*store);
  reopen();
  expect_right(some_ids(10000));
  EXPECT_EQ(list(*store, 0), Ids());
  EXPECT_EQ(list(*store, 2), Ids({-2, 7}));
}

TEST_F(StoreOnDisk, RewrittenRowsTakeLittleMoreRoom) {
  constexpr int64_t kRows = 32 * kRowsPerMiB;
  for (int64_t step = 0; step < 12; ++step) {
    write(*store, range(step % 4 * kRows / 4, (step % 4 + 1) * kRows / 4), step);
    flush(*store);
    EXPECT_LT(flushed_rows(), 1.4 * kRows);
  }
  EXPECT_EQ(read(*store, {0, kRows - 1}), (Stamps{{0, 8}, {kRows - 1, 11}}));
}

TEST_F(StoreOnDisk, ErasedRowsGiveTheirRoomToNewOnes) {
  constexpr int64_t kRows = 24 * kRowsPerMiB;
  for (int64_t step = 0; step < 3; ++step) {
    store->erase(keys_of(list(*store), 0));
    write(*store, range(step * kRows, (step + 1) * kRows), step);
    flush(*store);
    EXPECT_LT(flushed_rows(), 1.4 * kRows);
  }
}

TEST_F(StoreOnDisk, AStreamOfNewIdsBehindAHorizonTakesNoMoreRoom) {
  constexpr int64_t kStepsAlive = 4;
  for (const int64_t rows : {kRowsPerMiB, 8 * kRowsPerMiB}) {  // without partitions, and with
    const int64_t first = rows;
    for (int64_t step = first; step < first + 14; ++step) {
      std::thread trainer([&] { store->set_horizon(0, step - kStepsAlive); });
      write(*store, range(step * rows, (step + 1) * rows), step);
      trainer.join();
      flush(*store);
      EXPECT_LT(flushed_rows(), 1.4 * kStepsAlive * rows + 2 * kRowsPerMiB);
    }
    const Ids alive = range((first + 14 - kStepsAlive) * rows, (first + 14) * rows);
    EXPECT_EQ(list(*store), alive);
    EXPECT_EQ(read(*store, alive).size(), alive.size());
  }
}

TEST_F(StoreOnDisk, ReclaimingSparesOtherTablesAndEarlierCommits) {
  const Ids ids = range(0, 20 * kRowsPerMiB);
  write(*store, ids, 1);
  write(*store, {5}, 1, 1);
  const uint64_t earlier = store->commit("");
  reopen();

  // The horizon belongs to the draft, and comes over with its rows.
  const auto draft = store->make_draft();
  draft->copy_rows_from(*store, {});
  draft->set_horizon(0, 1);
  store->swap_rows(*draft);
  draft->close();
  store->commit("");
  EXPECT_LT(flushed_rows(), 3 * kRowsPerMiB);
  EXPECT_EQ(list(*store), Ids());
  EXPECT_EQ(read(*store, {5}, 1), all_with({5}, 1));

  store->go_to(earlier);
  EXPECT_EQ(read(*store, ids), all_with(ids, 1));
}

TEST_F(StoreOnDisk, AReclaimedRowDoesNotUncoverAnEarlierVersion) {
  write(*store, range(0, 20 * kRowsPerMiB), 9);
  flush(*store);
  store->set_horizon(0, 1);
  write(*store, {3}, 1);
  flush(*store);

  // So many small runs must be merged, and without the large one that has the first version.
  int64_t neighbour = 4;
  while (RowKey{0, static_cast<uint64_t>(neighbour)}.partition() != RowKey{0, 3}.partition()) {
    ++neighbour;
  }
  for (int step = 0; step < 40; ++step) {
    write(*store, {neighbour}, 9);
    flush(*store);
  }
  EXPECT_EQ(read(*store, {2, 3}), all_with({2}, 9));
}

// The limits fail the making of partitions, a run, and a merge.
TEST_F(StoreOnDisk, LosesNoRowOnAFullDisk) {
  constexpr int64_t kRows = 12 * kRowsPerMiB;
  write(*store, range(0, kRows), 0);
  flush(*store);
  write(*store, range(kRows, 2 * kRows), 0);
  int64_t stamp = 0;
  for (const rlim_t bytes : {0, 5000, 100'000, 2'000'000}) {
    {
      const FilesLimitedTo limit(bytes);
      write(*store, range(0, kRows), ++stamp);
      EXPECT_THROW(flush(*store), StoreError) << bytes;
      EXPECT_EQ(read(*store, range(0, kRows)), all_with(range(0, kRows), stamp));
    }
    if (bytes >= 100'000) flush(*store);
  }
  reopen();
  EXPECT_EQ(read(*store, range(0, kRows)), all_with(range(0, kRows), stamp));
  EXPECT_EQ(read(*store, range(kRows, 2 * kRows)), all_with(range(kRows, 2 * kRows), 0));
}

TEST_F(StoreOnDisk, KeepsRowsWhoseWriteInTheBackgroundFailed) {
  const Ids ids = range(0, 8 * kRowsPerMiB);
  int32_t table = 0;
  {
    const FilesLimitedTo limit(1'000'000);
    EXPECT_THROW(for (; table < 20; ++table) write(*store, ids, 1, table), StoreError);
    for (int32_t earlier = 0; earlier < table; ++earlier) EXPECT_EQ(list(*store, earlier), ids);
  }
  write(*store, ids, 1, table);
  flush(*store);
  reopen();
  for (; table >= 0; --table) EXPECT_EQ(list(*store, table), ids);
}

// A wrong bit in a filter would make a row look new.
TEST_F(StoreOnDisk, ReportsADamagedFilter) {
  const Ids ids = range(0, 20 * kRowsPerMiB);
  write(*store, ids, 1);
  flush(*store);
  const fs::path folder = last_flush();
  store.reset();
  for (const auto& entry : fs::directory_iterator(folder)) {
    if (entry.file_size() < 1'000'000) continue;
    std::string bytes(entry.file_size(), '\0');
    std::fstream file(entry.path(), std::ios::in | std::ios::out | std::ios::binary);
    file.read(bytes.data(), static_cast<std::streamsize>(bytes.size()));
    const size_t name = bytes.rfind("tbe.filter");
    ASSERT_NE(name, std::string::npos);
    file.seekp(static_cast<std::streamoff>(name + 100)).put(static_cast<char>(~bytes[name + 100]));
    break;
  }
  EXPECT_THROW((reopen(), read(*store, ids)), StoreError);
}

}  // namespace
}  // namespace tbe::store
