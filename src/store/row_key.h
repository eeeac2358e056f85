// How a store on disk names a row, and in which partition it keeps it. See docs/formats.md.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "core/rounding.h"

namespace tbe::store {

constexpr int kPartitionBits = 3;
constexpr size_t kPartitions = size_t{1} << kPartitionBits;

struct RowKey {
  static constexpr size_t kBytes = 12;
  using Bytes = std::array<char, kBytes>;

  uint32_t table = 0;
  uint64_t id = 0;

  bool operator==(const RowKey& other) const { return id == other.id && table == other.table; }
  bool operator<(const RowKey& other) const {
    return table != other.table ? table < other.table : id < other.id;
  }

  [[nodiscard]] uint64_t hash() const { return mix(table, id); }
  [[nodiscard]] size_t partition() const { return hash() >> (64 - kPartitionBits); }

  // Big-endian, so that the bytes sort as the keys do.
  [[nodiscard]] Bytes encode() const {
    Bytes bytes;
    TBE_UNROLL
    for (int byte = 0; byte < 4; ++byte) bytes[3 - byte] = static_cast<char>(table >> (8 * byte));
    TBE_UNROLL
    for (int byte = 0; byte < 8; ++byte) bytes[11 - byte] = static_cast<char>(id >> (8 * byte));
    return bytes;
  }

  static RowKey decode(const char* bytes) {
    RowKey key;
    TBE_UNROLL
    for (int at = 0; at < 4; ++at) key.table = key.table << 8 | static_cast<uint8_t>(bytes[at]);
    TBE_UNROLL
    for (int at = 4; at < 12; ++at) key.id = key.id << 8 | static_cast<uint8_t>(bytes[at]);
    return key;
  }
};

// The one key that is not a row's. It sorts after all of those, and has another length.
constexpr std::string_view kRecordKey = "\xff commit";
static_assert(kRecordKey.size() != RowKey::kBytes);

}  // namespace tbe::store
