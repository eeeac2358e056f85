// A row shared by a group of lanes: CUDA's Lanes, as core/row.h describes them. Every lane of the
// warp runs a row's code, also one without columns, so that all shuffles have the full mask.
//
// All kinds of lanes give the same bits. A sum over a row first adds the columns that are 128
// apart, and then forms one binary tree over the 128, however those are shared out.
#pragma once

#include "core/rounding.h"
#include "sum_gradients.cuh"
#include "warp.cuh"

namespace tbe::cuda {

constexpr int kColumnsPerRound = kWarpSize * kNarrowWidth;

// If kIsWhole, a lane has a whole, aligned vector or no columns at all.
template <int kWidth, bool kIsWhole>
struct SliceBase {
  Columns columns;

  template <class T>
  [[nodiscard]] __device__ __forceinline__ Packed<T, kWidth> load(const T* row) const {
    return load_packed<kWidth, Access::kReadWrite, kIsWhole>(row + columns.first, columns.count);
  }

  template <class T>
  __device__ __forceinline__ void store(T* row, const Vector<kWidth>& value) const {
    if (columns.count > 0) store_vector<kIsWhole>(row + columns.first, value, columns.count);
  }

  template <class T>
  [[nodiscard]] __device__ __forceinline__ Vector<kWidth> round_at_random(
      const Vector<kWidth>& value, const Noise& noise, T type) const {
    return Vector<kWidth>::of([&](int i) {
      const auto column = static_cast<uint32_t>(columns.first + i);
      return tbe::round_at_random(value[i], noise.at(column), type);
    });
  }
};

template <int kLaneWidth>
struct LanesBase {
  static constexpr int kWidth = kLaneWidth;
  using Vector = cuda::Vector<kWidth>;

  LaneGroup group;
  int dim;  // 0 in a group that has no row this time

  [[nodiscard]] __device__ __forceinline__ Columns columns(int round) const {
    const int first = round * kColumnsPerRound + group.rank * kWidth;
    return {first, lesser(dim - first, kWidth)};
  }

  [[nodiscard]] __device__ __forceinline__ float total(const Vector& value) const {
    return group.sum(columns(0).count > 0 ? value.sum() : 0.0F);
  }

  template <class Body>
  __device__ __forceinline__ void once(Body&& body) const {
    __syncwarp();
    if (group.rank == 0 && dim > 0) body();
  }
};

// A row of whole vectors with FP32 states, which stays in registers from its fetch to its store.
// It is fetched before its gradient is summed, so that all those loads overlap.
template <int kWidth, int kRounds>
struct RegisterLanes : LanesBase<kWidth> {
  static constexpr int kMaxDim = kRounds * kColumnsPerRound;

  // Values stay as they came from memory until they are read, or converting them would wait for
  // the load. 16-bit weights take the first half of the words.
  struct Registers {
    Vector<kWidth> gradient = 0.0F;
    Packed<float, kWidth> quantities[1 + kMaxStates] = {};
  };

  struct Slice : SliceBase<kWidth, true> {
    Registers& registers;

    template <class T>
    [[nodiscard]] __device__ __forceinline__ Vector<kWidth> read(int quantity,
                                                                 const T* /*row*/) const {
      Packed<T, kWidth> packed;
      memcpy(&packed, &registers.quantities[quantity], sizeof(packed));
      return packed.unpack();
    }

    // With one round, total() drops a lane without columns, which is cheaper.
    [[nodiscard]] __device__ __forceinline__ Vector<kWidth> mask(
        const Vector<kWidth>& value) const {
      return kRounds == 1 || this->columns.count > 0 ? value : 0.0F;
    }

    [[nodiscard]] __device__ __forceinline__ Vector<kWidth> gradient() const {
      return registers.gradient;
    }

    __device__ __forceinline__ void set_gradient(const Vector<kWidth>& value) const {
      registers.gradient = value;
    }
  };

  mutable Registers registers[kRounds] = {};
  mutable float row_states[1 + kMaxStates] = {};

  static constexpr TBE_INLINE int staged_bytes(int /*max_dim*/) { return 0; }

  __device__ __forceinline__ RegisterLanes(const LanesBase<kWidth>& base, void* /*staging*/)
      : LanesBase<kWidth>(base) {}

  template <class Body>
  __device__ __forceinline__ void for_each_slice(Body&& body) const {
    TBE_UNROLL
    for (int round = 0; round < kRounds; ++round) {
      body(Slice{{this->columns(round)}, registers[round]});
    }
  }

  template <class T>
  __device__ __forceinline__ void fetch_elements(int quantity, const T* row) const {
    for_each_slice([&](const Slice& slice) {
      if (slice.columns.count <= 0) return;
      const Packed<T, kWidth> packed = slice.load(row);
      memcpy(&slice.registers.quantities[quantity], &packed, sizeof(packed));
    });
  }

  template <class T>
  __device__ __forceinline__ void fetch_state(int quantity, const T* value) const {
    row_states[quantity] = to_float(*value);
  }

  [[nodiscard]] __device__ __forceinline__ float read(int quantity, const void* /*value*/) const {
    return row_states[quantity];
  }
};

// Any row. Its gradient lies in shared memory, and the rest is loaded anew for each use.
struct StagedLanes : LanesBase<kNarrowWidth> {
  struct Slice : SliceBase<kWidth, false> {
    Vector* staged;  // no other lane touches it

    template <class T>
    [[nodiscard]] __device__ __forceinline__ Vector read(int /*quantity*/, const T* row) const {
      return load(row).unpack();
    }

    [[nodiscard]] __device__ __forceinline__ Vector mask(const Vector& value) const {
      return Vector::of([&](int i) { return i < columns.count ? value[i] : 0.0F; });
    }

    [[nodiscard]] __device__ __forceinline__ Vector gradient() const { return *staged; }
    __device__ __forceinline__ void set_gradient(const Vector& value) const { *staged = value; }
  };

  Vector* staging;

  static constexpr TBE_INLINE int staged_bytes(int max_dim) {
    return round_up(max_dim, kColumnsPerRound) * static_cast<int>(sizeof(float));
  }

  __device__ __forceinline__ StagedLanes(const LanesBase<kWidth>& base, void* staging)
      : LanesBase<kWidth>(base), staging(static_cast<Vector*>(staging)) {}

  template <class Body>
  __device__ __forceinline__ void for_each_slice(Body&& body) const {
    TBE_NO_UNROLL
    for (int round = 0; columns(round).count > 0; ++round) {
      body(Slice{{columns(round)}, staging + (round * kWarpSize + lane_index())});
    }
  }

  template <class T>
  __device__ __forceinline__ void fetch_elements(int /*quantity*/, const T* row) const {
    for_each_slice([&](const Slice& slice) { prefetch(row + slice.columns.first); });
  }

  static __device__ __forceinline__ void fetch_state(int /*quantity*/, const void* value) {
    prefetch(value);
  }

  template <class T>
  static __device__ __forceinline__ float read(int /*quantity*/, const T* value) {
    return to_float(*value);
  }
};

}  // namespace tbe::cuda
