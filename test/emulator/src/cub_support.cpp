#include "emulator/cub_support.h"

#include "device.h"
#include "emulator/emulator.h"
#include "text.h"

namespace tbe::emulator::detail {

bool claim_temporary_storage(const char* algorithm, void* storage, size_t& bytes, int64_t items,
                             cudaStream_t stream) {
  if (items < 0) throw Fault(concat(algorithm, ": the count of items is negative: ", items));

  // Like CUB's, it is never zero, is not a multiple of any alignment, and grows with the input.
  const size_t needed = 255 + 2 * static_cast<size_t>(items);
  if (storage == nullptr) {
    bytes = needed;
    return false;
  }
  if (bytes < needed) {
    throw Fault(concat(algorithm, ": needs ", needed, " bytes of temporary storage, got ", bytes));
  }
  enqueue(stream, [storage, bytes] { poison(storage, bytes); });

  const std::scoped_lock lock(device().mutex);
  ++device().counters.cub_calls;
  return true;
}

bool flip_coin() {
  const std::scoped_lock lock(device().mutex);
  return device().random.below(2) == 0;
}

}  // namespace tbe::emulator::detail
