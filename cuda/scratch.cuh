#pragma once

#include <cstring>
#include <memory>
#include <vector>

#include "launch.cuh"

namespace tbe::cuda {

// All the device memory that a call needs, in one allocation. The parts of a call first say what
// they need and where its address goes; allocate() then fills in those addresses.
class Scratch {
 public:
  template <class T>
  void reserve(int64_t count, T** address) {
    parts_.push_back({static_cast<void*>(address), reserved_bytes_, /*is_upload=*/false});
    reserved_bytes_ += round_up(count * sizeof(T), kAlignment);
  }

  // Memory that DeviceBatch::send fills with `values`.
  template <class T, class Target>
  void upload(const std::vector<T>& values, Target** address) {
    static_assert(std::is_same_v<T, std::remove_const_t<Target>>);
    const size_t first = uploads_.size();
    uploads_.resize(first + divide_up(values.size() * sizeof(T), sizeof(uint4)));
    if (!values.empty()) std::memcpy(&uploads_[first], values.data(), values.size() * sizeof(T));
    parts_.push_back({static_cast<void*>(address), first * sizeof(uint4), /*is_upload=*/true});
  }

  void allocate(const Stream& stream);

  [[nodiscard]] const std::vector<uint4>& uploads() const { return uploads_; }
  [[nodiscard]] uint4* upload_target() const { return static_cast<uint4*>(memory_.get()); }

 private:
  static constexpr size_t kAlignment = 128;  // a cache line

  struct Part {
    void* pointer_to_set;
    size_t offset;  // among the uploads, which come first, or among the rest
    bool is_upload;
  };

  std::vector<Part> parts_;
  std::vector<uint4> uploads_;
  size_t reserved_bytes_ = 0;
  std::shared_ptr<void> memory_;
};

}  // namespace tbe::cuda
