// A row shared by a group of lanes: CUDA's Lanes, as core/row.h describes them. Every lane of the
// warp runs a row's code, also one without columns, so that all shuffles have the full mask.
#pragma once

#include "core/rounding.h"
#include "sum_gradients.cuh"
#include "warp.cuh"

namespace tbe::cuda {

// What a slice does the same way wherever its gradient is kept.
template <int kWidth>
struct SliceBase {
  Columns columns;
  bool is_whole;  // true if the tables have only whole, aligned vectors

  template <class T>
  [[nodiscard]] __device__ __forceinline__ Packed<T, kWidth> load(const T* row) const {
    return load_packed<kWidth, Access::kReadWrite>(row + columns.first, columns.count, is_whole);
  }

  template <class T>
  __device__ __forceinline__ void store(T* row, const Vector<kWidth>& value) const {
    if (columns.count > 0) store_vector(row + columns.first, value, columns.count, is_whole);
  }

  [[nodiscard]] __device__ __forceinline__ Vector<kWidth> mask(const Vector<kWidth>& value) const {
    return Vector<kWidth>::of([&](int i) { return i < columns.count ? value[i] : 0.0F; });
  }

  template <class T>
  [[nodiscard]] __device__ __forceinline__ Vector<kWidth> round_at_random(
      const Vector<kWidth>& value, const Noise& noise, T type) const {
    return Vector<kWidth>::of([&](int i) {
      return tbe::round_at_random(value[i], noise.at(static_cast<uint32_t>(columns.first + i)),
                                  type);
    });
  }
};

template <int kLaneWidth>
struct LanesBase {
  static constexpr int kWidth = kLaneWidth;
  using Vector = cuda::Vector<kWidth>;

  LaneGroup group;
  int dim;  // 0 in a group that has no row this time
  bool is_whole;

  [[nodiscard]] __device__ __forceinline__ SliceBase<kWidth> slice(int round) const {
    const int column = (round * group.size + group.rank) * kWidth;
    return {{column, lesser(dim - column, kWidth)}, is_whole};
  }

  [[nodiscard]] __device__ __forceinline__ float total(const Vector& value) const {
    return group.sum(value.sum());
  }

  template <class Body>
  __device__ __forceinline__ void once(Body&& body) const {
    __syncwarp();
    if (group.rank == 0 && dim > 0) body();
  }
};

// A row of up to kVectors vectors for each lane, which stays in registers from its fetch to its
// store. It is fetched before its gradient is summed, so that all those loads overlap.
template <int kWidth, int kVectors>
struct RegisterLanes : LanesBase<kWidth> {
  static constexpr int kMaxDim = kWarpSize * kVectors * kWidth;

  // Values stay as they came from memory until they are read, or converting them would wait for
  // the load. A 16-bit type takes the first half of the words.
  struct Registers {
    Vector<kWidth> gradient = 0.0F;
    Packed<float, kWidth> quantities[1 + kMaxStates] = {};
  };

  struct Slice : SliceBase<kWidth> {
    Registers& registers;

    template <class T>
    [[nodiscard]] __device__ __forceinline__ Vector<kWidth> read(int quantity,
                                                                 const T* /*row*/) const {
      Packed<T, kWidth> packed;
      memcpy(&packed, &registers.quantities[quantity], sizeof(packed));
      return packed.unpack();
    }

    [[nodiscard]] __device__ __forceinline__ Vector<kWidth> gradient() const {
      return registers.gradient;
    }

    __device__ __forceinline__ void set_gradient(const Vector<kWidth>& value) const {
      registers.gradient = value;
    }
  };

  mutable Registers registers[kVectors] = {};
  mutable uint32_t row_values[1 + kMaxStates] = {};

  static constexpr TBE_INLINE int staged_bytes(int /*max_dim*/) { return 0; }

  __device__ __forceinline__ RegisterLanes(const LanesBase<kWidth>& base, void* /*staging*/)
      : LanesBase<kWidth>(base) {}

  template <class Body>
  __device__ __forceinline__ void for_each_slice(Body&& body) const {
    TBE_UNROLL
    for (int round = 0; round < kVectors; ++round)
      body(Slice{this->slice(round), registers[round]});
  }

  template <class T>
  __device__ __forceinline__ void fetch_elements(int quantity, const T* row) const {
    for_each_slice([&](const Slice& slice) {
      if (slice.columns.count <= 0) return;
      const Packed<T, kWidth> packed = slice.load(row);
      memcpy(&slice.registers.quantities[quantity], &packed, sizeof(packed));
    });
  }

  __device__ __forceinline__ void fetch_value(int quantity, const float* value) const {
    row_values[quantity] = bit_cast<uint32_t>(*value);
  }

  __device__ __forceinline__ void fetch_value(int quantity, const BFloat16* value) const {
    row_values[quantity] = value->bits;
  }

  [[nodiscard]] __device__ __forceinline__ float read(int quantity, const float* /*value*/) const {
    return bit_cast<float>(row_values[quantity]);
  }

  [[nodiscard]] __device__ __forceinline__ float read(int quantity,
                                                      const BFloat16* /*value*/) const {
    return to_float(BFloat16{static_cast<uint16_t>(row_values[quantity])});
  }
};

// A row too wide for registers. The whole warp walks it in rounds, its gradient lies in shared
// memory, and the rest is loaded anew for each use.
template <int kWidth>
struct StagedLanes : LanesBase<kWidth> {
  static constexpr int kRoundColumns = kWarpSize * kWidth;

  struct Slice : SliceBase<kWidth> {
    Vector<kWidth>* staged;  // no other lane touches it

    template <class T>
    [[nodiscard]] __device__ __forceinline__ Vector<kWidth> read(int /*quantity*/,
                                                                 const T* row) const {
      return this->load(row).unpack();
    }

    [[nodiscard]] __device__ __forceinline__ Vector<kWidth> gradient() const { return *staged; }

    __device__ __forceinline__ void set_gradient(const Vector<kWidth>& value) const {
      *staged = value;
    }
  };

  Vector<kWidth>* staging;

  static constexpr TBE_INLINE int staged_bytes(int max_dim) {
    return round_up(max_dim, kRoundColumns) * sizeof(float);
  }

  __device__ __forceinline__ StagedLanes(const LanesBase<kWidth>& base, void* staging)
      : LanesBase<kWidth>(base), staging(static_cast<Vector<kWidth>*>(staging)) {}

  template <class Body>
  __device__ __forceinline__ void for_each_slice(Body&& body) const {
    TBE_NO_UNROLL
    for (int round = 0; this->slice(round).columns.count > 0; ++round) {
      body(Slice{this->slice(round), staging + round * kWarpSize + lane_index()});
    }
  }

  template <class T>
  __device__ __forceinline__ void fetch_elements(int /*quantity*/, const T* row) const {
    for_each_slice([&](const Slice& slice) { prefetch(row + slice.columns.first); });
  }

  __device__ __forceinline__ void fetch_value(int /*quantity*/, const void* value) const {
    prefetch(value);
  }

  template <class T>
  [[nodiscard]] __device__ __forceinline__ float read(int /*quantity*/, const T* value) const {
    return to_float(*value);
  }
};

}  // namespace tbe::cuda
