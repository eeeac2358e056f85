#include "scratch.cuh"

namespace tbe::cuda {

void Scratch::allocate(const Stream& stream) {
  const size_t upload_bytes = round_up(uploads_.size() * sizeof(uint4), kAlignment);
  if (upload_bytes + reserved_bytes_ == 0) return;
  memory_ = stream.runtime().allocate_scratch(upload_bytes + reserved_bytes_);
  char* const start = static_cast<char*>(memory_.get());
  for (const Part& part : parts_) {
    const char* address = start + (part.is_upload ? 0 : upload_bytes) + part.offset;
    std::memcpy(part.pointer_to_set, static_cast<const void*>(&address), sizeof(address));
  }
}

}  // namespace tbe::cuda
