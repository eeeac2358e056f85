#include "serving/layout.h"

#include "core/errors.h"
#include "core/size_limits.h"

namespace tbe::serving {
namespace {

constexpr int64_t kFloatTypes = 3;
constexpr int64_t kNoIds = -1;
constexpr int64_t kNoFirstRows = -1;

// The address of `count` items at `offset`, with `room` more bytes behind them.
const char* locate(std::string_view buffer, int64_t offset, int64_t count, int64_t item_bytes,
                   int64_t room = 0) {
  const int64_t size = static_cast<int64_t>(buffer.size()) - room;
  const bool fits = 0 <= offset && offset <= size && 0 <= count && count <= kMaxRows &&
                    count * item_bytes <= size - offset;
  require(fits, count, " items of ", item_bytes, " bytes at offset ", offset,
          " do not fit in a buffer of ", buffer.size(), " bytes");
  require((reinterpret_cast<uintptr_t>(buffer.data()) + offset) % 8 == 0, "the items at offset ",
          offset, " are not aligned to 8 bytes");
  return buffer.data() + offset;
}

RowLayer read_layer(const int64_t* columns, std::string_view buffer, int stride) {
  RowLayer layer;
  layer.row_count = layer.id_count = columns[1];
  layer.rows = locate(buffer, columns[0], layer.row_count, stride, kBytesReadPastRows);
  if (columns[3] == kNoIds) return layer;
  layer.id_count = columns[3];
  require(layer.row_count <= layer.id_count && layer.id_count <= kMaxIndexedIds, "a layer has ",
          layer.id_count, " ids; allowed are its ", layer.row_count, " rows to ", kMaxIndexedIds);
  layer.index = RowIndex(layer.id_count);
  layer.ids = reinterpret_cast<const int64_t*>(locate(buffer, columns[2], layer.id_count, 8));
  layer.entries = reinterpret_cast<const uint32_t*>(
      locate(buffer, columns[4], static_cast<int64_t>(layer.index.size), 4));
  return layer;
}

FirstRows read_first_rows(const int64_t* columns) {
  if (columns[0] == kNoFirstRows) return {};
  require(0 <= columns[0] && columns[0] < kFloatTypes, "the first weights have type ", columns[0],
          "; allowed are -1 to 2");
  const auto lower = static_cast<float>(bit_cast<double>(columns[2]));
  const auto upper = static_cast<float>(bit_cast<double>(columns[3]));
  return {true, static_cast<DType>(columns[0]), lower, upper - lower,
          static_cast<uint64_t>(columns[1])};
}

}  // namespace

RowArray row_type(int64_t number, int dim) {
  require(0 <= number && number < kFloatTypes + 3, "the row type is ", number,
          "; allowed are 0 to 5");
  RowArray type;
  if (number < kFloatTypes) {
    type.dtype = static_cast<DType>(number);
  } else {
    type.code_bits = 8 >> (number - kFloatTypes);
  }
  type.stride = packed_row_bytes(type.dtype, type.code_bits, dim);
  return type;
}

void add_table(Layout& layout, const int64_t* columns,
               const std::vector<std::string_view>& buffers) {
  const size_t index = layout.tables.size();
  require(columns[0] >= kHashed, "table ", index, " has ", columns[0], " rows");
  require(1 <= columns[1] && columns[1] <= kMaxDim, "table ", index, " has dim ", columns[1],
          "; allowed are 1 to ", kMaxDim);
  Table& table = layout.tables.emplace_back();
  table.rows = columns[0];
  table.dim = static_cast<int32_t>(columns[1]);
  table.weights = row_type(columns[2], table.dim);

  std::vector<RowLayer>& layers = layout.served.layers;
  const auto first_layer = static_cast<int32_t>(layers.size());
  for (size_t buffer = buffers.size(); buffer-- > 0;) {
    const RowLayer layer = read_layer(columns + kTableColumns + buffer * kLayerColumns,
                                      buffers[buffer], table.weights.stride);
    table.weights.base = const_cast<char*>(layer.rows);
    if (layer.id_count > 0) layers.push_back(layer);
  }
  layout.served.tables.push_back(
      {first_layer, static_cast<int32_t>(layers.size()), read_first_rows(columns + 3)});
}

}  // namespace tbe::serving
