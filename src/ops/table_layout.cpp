#include "ops/table_layout.h"

#include <limits>
#include <utility>

#include "core/errors.h"
#include "core/size_limits.h"

namespace tbe::ops {
namespace {

constexpr int64_t kLeadingColumns = 3;
constexpr int64_t kColumnsPerQuantity = 3;
constexpr int64_t kMaxColumns = kLeadingColumns + 64 * kColumnsPerQuantity;
constexpr int64_t kNoBuffer = -1;

struct Buffer {
  char* data;
  int64_t elements;
  int64_t element_size;
  ScalarType type;
};

class LayoutReader {
 public:
  LayoutReader(const std::vector<Tensor>& buffers, TorchRuntime& runtime) {
    buffers_.reserve(buffers.size());
    for (const Tensor& buffer : buffers) {
      require(buffer.is_contiguous(), "each of buffers must be contiguous");
      buffers_.push_back({address_of(buffer, runtime), buffer.numel(),
                          static_cast<int64_t>(buffer.element_size()), buffer.scalar_type()});
    }
  }

  [[nodiscard]] Table read(int64_t index, const int64_t* columns, int64_t column_count,
                           const Quantities& quantities) const {
    const int64_t rows = columns[0];
    const int64_t dim = columns[1];
    require(0 <= rows && rows <= kMaxRows, "table ", index, " has ", rows,
            " rows; allowed are 0 to ", kMaxRows);
    require(1 <= dim && dim <= kMaxDim, "table ", index, " has dim ", dim, "; allowed are 1 to ",
            kMaxDim);
    Table table;
    table.rows = rows;
    table.dim = static_cast<int32_t>(dim);
    table.trainable = columns[2] != 0;

    const int64_t* place = columns + kLeadingColumns;
    ScalarType type = {};
    table.weights = locate(index, "weights", place, rows, dim, type);
    table.weights.dtype = float_dtype("the weights", type);
    for (size_t i = 0; quantities.rule != nullptr && i < quantities.rule->states.size(); ++i) {
      const StateSpec& state = quantities.rule->states[i];
      place += kColumnsPerQuantity;
      table.states[i] =
          locate(index, state.name, place, rows, state.per == Per::kRow ? 1 : dim, type);
      if (type != ScalarType::Float && type != ScalarType::BFloat16) {
        refuse(state.name, " must be float32 or bfloat16, not ", to_text(type));
      }
      table.states[i].dtype = float_dtype(state.name, type);
    }
    if (quantities.prev_iter) {
      table.prev_iter =
          locate(index, "prev_iter", columns + column_count - kColumnsPerQuantity, rows, 1, type);
      if (type != ScalarType::Long) refuse("prev_iter must be int64, not ", to_text(type));
    }
    return table;
  }

  [[nodiscard]] RowArray read_ids(int64_t index, const int64_t* place, int64_t rows) const {
    if (place[0] == kNoBuffer) return {};
    ScalarType type = {};
    const RowArray ids = locate(index, "row_ids", place, rows, 1, type);
    if (type != ScalarType::Long) refuse("row_ids must be int64, not ", to_text(type));
    return ids;
  }

  // For rows that lie end to end.
  [[nodiscard]] CacheColumn read_column(int64_t index, const int64_t* place, int64_t rows) const {
    ScalarType type = {};
    require(place[2] >= 1, "table ", index, " has a stride of ", place[2]);
    const RowArray array = locate(index, "rows", place, rows, place[2], type);
    require(array.stride % 2 == 0, "table ", index, " has rows of ", array.stride, " bytes");
    return {array.base, array.stride};
  }

 private:
  RowArray locate(int64_t table, const char* name, const int64_t* place, int64_t rows,
                  int64_t width, ScalarType& type) const {
    const int64_t index = place[0];
    const int64_t offset = place[1];
    const int64_t stride = place[2];
    require(0 <= index && index < static_cast<int64_t>(buffers_.size()), "table ", table,
            " has its ", name, " in buffer ", index, ", but there are ", buffers_.size(),
            " buffers");
    const Buffer& buffer = buffers_[index];
    constexpr int64_t kMaxStride = std::numeric_limits<int32_t>::max() / 16;
    const bool fits = width <= stride && stride <= kMaxStride && 0 <= offset &&
                      offset <= buffer.elements &&
                      (rows == 0 || (rows - 1) * stride + width <= buffer.elements - offset);
    require(fits, "the ", name, " of table ", table, " (", rows, " rows of ", width, " at offset ",
            offset, " with stride ", stride, ") do not fit in buffer ", index, " of ",
            buffer.elements, " elements");
    require(buffer.data != nullptr || rows == 0, "buffer ", index, " has no memory");
    require((reinterpret_cast<uintptr_t>(buffer.data) & (buffer.element_size - 1)) == 0, "buffer ",
            index, " is not aligned to its elements");
    type = buffer.type;
    return {buffer.data + offset * buffer.element_size,
            static_cast<int32_t>(stride * buffer.element_size)};
  }

  std::vector<Buffer> buffers_;
};

void require_description(const char* name, const Tensor& tensor) {
  require_device(name, tensor, cpu_device());
  require_type(name, tensor, ScalarType::Long);
  require_rank(name, tensor, 2);
}

int64_t count_tables(const Tensor& tables) {
  require_description("tables", tables);
  const int64_t count = tables.size(0);
  require(1 <= count && count <= kMaxTables, "there are ", count, " tables; allowed are 1 to ",
          kMaxTables);
  return count;
}

void read_row_ids(const Tensor& row_ids, const LayoutReader& reader, std::vector<Table>& tables) {
  require_description("row_ids", row_ids);
  const Shape shape = {static_cast<int64_t>(tables.size()), kColumnsPerQuantity};
  if (shape_of(row_ids) != shape) {
    refuse("row_ids has shape ", to_text(shape_of(row_ids)), "; it must have ", to_text(shape));
  }
  const Tensor packed = as_contiguous(row_ids);
  const auto* places = static_cast<const int64_t*>(aligned_address("row_ids", packed));
  for (int64_t index = 0; index < shape[0]; ++index) {
    tables[index].ids = reader.read_ids(index, places + index * shape[1], tables[index].rows);
  }
}

}  // namespace

char* address_of(const Tensor& buffer, TorchRuntime& runtime) {
  require_device("each of buffers", buffer, buffer.is_cpu() ? cpu_device() : runtime.device());
  void* data = buffer.data_ptr();
  if (buffer.is_cpu() && !runtime.device().is_cpu() && buffer.numel() > 0) {
    data = runtime.backend().address_of_host_memory(data, runtime);
    require(data != nullptr, "each of buffers must be on ", to_text(runtime.device()),
            " or in pinned host memory");
  }
  return static_cast<char*>(data);
}

std::vector<Table> read_tables(const std::vector<Tensor>& buffers, const Tensor& tables,
                               const Quantities& quantities, TorchRuntime& runtime) {
  const int64_t count = count_tables(tables);
  const int64_t columns = tables.size(1);
  const size_t states = quantities.rule == nullptr ? 0 : quantities.rule->states.size();
  const auto needed = static_cast<int64_t>(
      kLeadingColumns + kColumnsPerQuantity * (1 + states + (quantities.prev_iter ? 1 : 0)));
  require(columns >= needed && (columns - kLeadingColumns) % kColumnsPerQuantity == 0,
          "tables has ", columns, " columns; this call needs ", needed,
          ", and further ones come in threes");
  require(columns <= kMaxColumns, "tables has ", columns, " columns; allowed are at most ",
          kMaxColumns);

  const LayoutReader reader(buffers, runtime);
  const Tensor layout = as_contiguous(tables);
  const auto* values = static_cast<const int64_t*>(aligned_address("tables", layout));
  std::vector<Table> result;
  result.reserve(count);
  for (int64_t index = 0; index < count; ++index) {
    result.push_back(reader.read(index, values + index * columns, columns, quantities));
    require(result[index].weights.dtype == result[0].weights.dtype, "the weights of table ", index,
            " differ in dtype from those of table 0");
  }
  if (quantities.row_ids != nullptr) read_row_ids(*quantities.row_ids, reader, result);
  return result;
}

serving::Layout read_served_tables(const std::vector<Tensor>& buffers, const Tensor& tables,
                                   const Device& device) {
  const int64_t count = count_tables(tables);
  const int64_t columns =
      serving::kTableColumns + serving::kLayerColumns * static_cast<int64_t>(buffers.size());
  require(tables.size(1) == columns, "tables has ", tables.size(1), " columns; with ",
          buffers.size(), " buffers it must have ", columns);
  std::vector<std::string_view> bytes;
  bytes.reserve(buffers.size());
  for (const Tensor& buffer : buffers) {
    require_device("each of buffers", buffer, device);
    require_type("each of buffers", buffer, ScalarType::Byte);
    require(buffer.is_contiguous(), "each of buffers must be contiguous");
    bytes.emplace_back(static_cast<const char*>(buffer.const_data_ptr()), buffer.numel());
  }
  const Tensor packed = as_contiguous(tables);
  const auto* values = static_cast<const int64_t*>(aligned_address("tables", packed));
  serving::Layout layout;
  layout.tables.reserve(count);
  layout.served.tables.reserve(count);
  layout.served.layers.reserve(count);
  for (int64_t index = 0; index < count; ++index) {
    serving::add_table(layout, values + index * columns, bytes);
  }
  return layout;
}

std::vector<int32_t> read_feature_tables(const Tensor& feature_tables, size_t table_count) {
  require_device("feature_tables", feature_tables, cpu_device());
  require_type("feature_tables", feature_tables, ScalarType::Long);
  require_rank("feature_tables", feature_tables, 1);
  const int64_t count = feature_tables.numel();
  require(1 <= count && count <= kMaxTables, "there are ", count, " features; allowed are 1 to ",
          kMaxTables);
  const Tensor packed = as_contiguous(feature_tables);
  const auto* tables = static_cast<const int64_t*>(aligned_address("feature_tables", packed));
  std::vector<int32_t> result;
  result.reserve(count);
  for (int64_t feature = 0; feature < count; ++feature) {
    require(0 <= tables[feature] && tables[feature] < static_cast<int64_t>(table_count), "feature ",
            feature, " uses table ", tables[feature], ", but there are ", table_count, " tables");
    result.push_back(static_cast<int32_t>(tables[feature]));
  }
  return result;
}

std::vector<CachedTable> read_cached_tables(const std::vector<Tensor>& buffers,
                                            const Tensor& tables,
                                            const std::vector<int64_t>& is_cached,
                                            TorchRuntime& runtime) {
  const auto count = static_cast<int64_t>(is_cached.size());
  const int64_t columns = tables.size(1);
  const int64_t quantities = (columns - kLeadingColumns) / kColumnsPerQuantity;
  require(count >= 1 && tables.size(0) % count == 0 && quantities <= kMaxCacheColumns,
          "tables does not fit a cache of ", count, " tables");
  const LayoutReader reader(buffers, runtime);
  const Tensor layout = as_contiguous(tables);
  const auto* values = static_cast<const int64_t*>(aligned_address("tables", layout));
  std::vector<CachedTable> result(count);
  for (int64_t index = 0, first_row = 0; index < count; ++index) {
    if (is_cached[index] == 0) continue;
    const int64_t* own = values + index * columns;
    result[index].first_row = std::exchange(first_row, first_row + own[0]);
    for (int64_t i = 0; i < quantities; ++i) {
      const int64_t* place = own + kLeadingColumns + i * kColumnsPerQuantity;
      result[index].columns[i] = reader.read_column(index, place, own[0]);
      result[index].row_bytes += result[index].columns[i].bytes;
    }
  }
  return result;
}

}  // namespace tbe::ops
