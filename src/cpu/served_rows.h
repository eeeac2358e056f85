#pragma once

#include "core/batch.h"
#include "core/served_table.h"
#include "host/pages.h"

namespace tbe::cpu {

// One worker's means to turn the ids of served tables into the addresses of their rows.
class ServedRowFinder {
 public:
  struct Result {
    bool has_all_rows = true;
    bool saw_bad_index = false;
  };

  // An id without a row gets `zeros`. The rows that it draws last until the next call.
  Result find(const ServedTables& served, int32_t table_index, const Table& table,
              const IntArray& indices, const void* zeros, const void** rows);

 private:
  host::Scratch wanted_;
  host::Scratch drawn_rows_;
};

}  // namespace tbe::cpu
