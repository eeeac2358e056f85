#include "store/rocksdb_buffered.h"

#include <algorithm>
#include <utility>

namespace tbe::store {
namespace {

// The manual and the planner count on 128 MiB, of which the outgoing buffer may take a run's.
constexpr size_t kMaxBufferedBytes = (size_t{128} << 20) - kMaxRunBytes;

constexpr size_t kKeysAhead = 8;  // for prefetching

RowKey key_at(const Keys& keys, size_t index) {
  return {static_cast<uint32_t>(keys.tables[index]), static_cast<uint64_t>(keys.ids[index])};
}

}  // namespace

void BufferedDatabase::prefetch(const RowKey& key) const {
  buffers_[key.partition()].prefetch(key);
}

const Change* BufferedDatabase::latest_change(const RowKey& key) const {
  const size_t partition = key.partition();
  if (const Change* change = buffers_[partition].find(key)) return change;
  const std::vector<Change>& outgoing = outgoing_.changes();
  const bool may_be_outgoing = !outgoing.empty() && outgoing.front().key.partition() == partition;
  return may_be_outgoing ? outgoing_.find(key) : nullptr;
}

std::vector<uint8_t> BufferedDatabase::read(Rows& rows) const {
  std::vector<uint8_t> found(rows.size());
  std::vector<Database::Wanted> on_disk;
  on_disk.reserve(rows.size());
  for (size_t i = 0; i < rows.size(); ++i) {
    if (i + kKeysAhead < rows.size()) prefetch(key_at(rows.keys(), i + kKeysAhead));
    const RowKey key = key_at(rows.keys(), i);
    if (const Change* change = latest_change(key); change == nullptr) {
      on_disk.push_back({key, i});
    } else if (change->row != nullptr) {
      database_.deliver({change->row, change->row_bytes}, i, rows, found);
    }
  }
  database_.read(on_disk, rows, found);
  return found;
}

template <class Apply>
void BufferedDatabase::change(const Keys& keys, Apply&& apply) {
  size_t bytes = buffered_bytes();
  for (size_t i = 0; i < keys.size(); ++i) {
    if (i + kKeysAhead < keys.size()) prefetch(key_at(keys, i + kKeysAhead));
    const RowKey key = key_at(keys, i);
    WriteBuffer& buffer = buffers_[key.partition()];
    if (bytes >= kMaxBufferedBytes || buffer.bytes() >= kMaxRunBytes) {
      const auto is_smaller = [](auto& a, auto& b) { return a.bytes() < b.bytes(); };
      start_writing(*std::max_element(buffers_.begin(), buffers_.end(), is_smaller));
      bytes = buffered_bytes();
    }
    bytes -= buffer.bytes();
    apply(buffer, key, i);
    bytes += buffer.bytes();
  }
}

void BufferedDatabase::write(const Rows& rows) {
  change(rows.keys(), [&](WriteBuffer& buffer, const RowKey& key, size_t index) {
    buffer.put(key, rows.row(index), rows.row_bytes());
  });
}

void BufferedDatabase::erase(const Keys& keys) {
  change(keys, [](WriteBuffer& buffer, const RowKey& key, size_t /*index*/) { buffer.erase(key); });
}

std::vector<int64_t> BufferedDatabase::list(int32_t table, uint64_t& cursor, size_t limit) const {
  if (limit == 0) return {};
  const RowKey first = {static_cast<uint32_t>(table), cursor};
  const int64_t horizon = horizons_->of(table);
  std::vector<uint64_t> ids;
  database_.scan(first, [&](uint64_t id, std::string_view row) {
    if (!is_gone(row.data(), row.size(), horizon) && latest_change({first.table, id}) == nullptr) {
      ids.push_back(id);
    }
    return ids.size() < limit;
  });

  const RowKey last = {first.table, ids.size() == limit ? ids.back() : ~uint64_t{0}};
  const auto add_ids_of = [&](const WriteBuffer& buffer) {
    for (const Change& change : buffer.changes()) {
      if (change.key < first || last < change.key || change.row == nullptr) continue;
      if (&buffer == &outgoing_ && latest_change(change.key) != &change) continue;
      if (!is_gone(change.row, change.row_bytes, horizon)) ids.push_back(change.key.id);
    }
  };
  for (const WriteBuffer& buffer : buffers_) add_ids_of(buffer);
  add_ids_of(outgoing_);

  const auto end = ids.begin() + static_cast<ptrdiff_t>(lesser(ids.size(), limit));
  std::nth_element(ids.begin(), end, ids.end());
  std::sort(ids.begin(), end);
  if (!ids.empty()) cursor = *(end - 1) + 1;
  return {ids.begin(), end};
}

void BufferedDatabase::save(const std::string& record, const std::filesystem::path& folder) {
  if (database_.needs_partitions_for(buffered_bytes())) {
    database_.split();
    for (WriteBuffer& buffer : buffers_) {
      if (!buffer.changes().empty()) start_writing(buffer);
    }
    finish_writing();
  }
  std::vector<Change> last_run;
  for (const WriteBuffer& buffer : buffers_) {
    last_run.insert(last_run.end(), buffer.changes().begin(), buffer.changes().end());
  }
  database_.save(std::move(last_run), record, folder);
  buffers_ = {};
}

size_t BufferedDatabase::buffered_bytes() const {
  size_t bytes = 0;
  for (const WriteBuffer& buffer : buffers_) bytes += buffer.bytes();
  return bytes;
}

void BufferedDatabase::start_writing(WriteBuffer& buffer) {
  finish_writing();
  database_.split();
  std::swap(outgoing_, buffer);
  writing_ = std::async(std::launch::async, [this] {
    try {
      database_.add_run(outgoing_.changes());
      return true;
    } catch (const StoreError&) {
      return false;
    }
  });
}

void BufferedDatabase::finish_writing() {
  if (outgoing_.changes().empty()) return;
  // After a failure there may be room by now. If not, this second attempt throws.
  if (!writing_.valid() || !writing_.get()) database_.add_run(outgoing_.changes());
  outgoing_ = {};
}

}  // namespace tbe::store
