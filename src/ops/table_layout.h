// Reads the ops' `buffers` and `tables` arguments into table views.
#pragma once

#include "core/rules.h"
#include "core/table.h"
#include "ops/runtime.h"
#include "serving/layout.h"

namespace tbe::ops {

// What a call reads or writes beside the weights.
struct Quantities {
  const RuleSpec* rule = nullptr;
  bool prev_iter = false;
  const Tensor* row_ids = nullptr;  // (buffer, offset, row stride) per table; buffer -1 for none
};

// Where the kernels find a buffer: on their device, or in host memory that they can address.
char* address_of(const Tensor& buffer, TorchRuntime& runtime);

// `tables` has a row per table: rows, dim, trainable, then (buffer, offset, row stride) for the
// weights, for each state of the optimizer and, under global weight decay, for prev_iter. Checks
// that every row of these lies inside its buffer.
std::vector<Table> read_tables(const std::vector<Tensor>& buffers, const Tensor& tables,
                               const Quantities& quantities, TorchRuntime& runtime);

// The same for the buffers of bytes and the `tables` that lookup_packed takes.
serving::Layout read_served_tables(const std::vector<Tensor>& buffers, const Tensor& tables,
                                   const Device& device);

std::vector<int32_t> read_feature_tables(const Tensor& feature_tables, size_t table_count);

// All quantities of the tables that have their flag in `is_cached`, from a description that
// read_tables has taken. It may list the tables several times over.
std::vector<CachedTable> read_cached_tables(const std::vector<Tensor>& buffers,
                                            const Tensor& tables,
                                            const std::vector<int64_t>& is_cached,
                                            TorchRuntime& runtime);

}  // namespace tbe::ops
