// One lane's share of a row, and how it moves between registers and global memory.
#pragma once

#include <cuda_runtime.h>

#include <type_traits>

#include "core/backend.h"

namespace tbe::cuda {

// The elements of type T in one 16-byte access.
template <class T>
constexpr int kWidthOf = 16 / sizeof(T);

// A lane's share of a row that does not move in such accesses. With more 16-bit elements, its two
// halves would touch the same sectors in separate accesses.
constexpr int kNarrowWidth = 4;

// Whether every row of `dim` elements is a number of aligned vectors of `width`.
template <class T>
TBE_INLINE bool has_whole_vectors(const RowArray& array, int dim, int width = kWidthOf<T>) {
  return array.aligned_to(lesser(width, kWidthOf<T>) * sizeof(T)) && dim % width == 0;
}

template <int kWidth>
struct alignas(16) Vector {
  float values[kWidth];

  Vector() = default;

  // Implicit, so that formulas can mix vectors and scalars.
  TBE_INLINE Vector(float value) {
    TBE_UNROLL
    for (int i = 0; i < kWidth; ++i) values[i] = value;
  }

  // The vector of element(0), element(1), ...
  template <class Element>
  static TBE_INLINE Vector of(Element&& element) {
    Vector result;
    TBE_UNROLL
    for (int i = 0; i < kWidth; ++i) result.values[i] = element(i);
    return result;
  }

  TBE_INLINE float operator[](int i) const { return values[i]; }

  friend TBE_INLINE Vector operator+(const Vector& a, const Vector& b) {
    return of([&](int i) { return a[i] + b[i]; });
  }
  friend TBE_INLINE Vector operator-(const Vector& a, const Vector& b) {
    return of([&](int i) { return a[i] - b[i]; });
  }
  friend TBE_INLINE Vector operator*(const Vector& a, const Vector& b) {
    return of([&](int i) { return a[i] * b[i]; });
  }
  // As accurate as the plain division for divisors up to 2^126. Those of the rules are roots.
  friend __device__ __forceinline__ Vector operator/(const Vector& a, const Vector& b) {
    return of([&](int i) { return __fdividef(a[i], b[i]); });
  }
  TBE_INLINE Vector& operator+=(const Vector& other) { return *this = *this + other; }
  TBE_INLINE Vector& operator-=(const Vector& other) { return *this = *this - other; }

  // The compiler is told to fuse nothing by itself, so that all kernels round alike.
  friend TBE_INLINE Vector multiply_add(const Vector& a, const Vector& b, const Vector& c) {
    return of([&](int i) { return fmaf(a[i], b[i], c[i]); });
  }

  // As a binary tree, which LaneGroup::sum continues.
  template <int kFirst = 0, int kCount = kWidth>
  [[nodiscard]] TBE_INLINE float sum() const {
    if constexpr (kCount == 1) {
      return values[kFirst];
    } else {
      return sum<kFirst, kCount / 2>() + sum<kFirst + kCount / 2, kCount / 2>();
    }
  }
};

template <int kWidth>
TBE_INLINE Vector<kWidth> clip(const Vector<kWidth>& value, float limit) {
  if (limit == kNoClipping) return value;
  return Vector<kWidth>::of([&](int i) { return tbe::clip(value[i], limit); });
}

// A Vector as it lies in memory. Converting it is a step of its own, so that several loads can be
// in flight before the first is waited for.
template <class T, int kWidth>
struct Packed {
  uint32_t words[kWidth * sizeof(T) / 4];  // as 16-bit values, they would take a register each

  static __device__ __forceinline__ Packed of(const Vector<kWidth>& vector) {
    T elements[kWidth];
    TBE_UNROLL
    for (int i = 0; i < kWidth; ++i) elements[i] = from_float<T>(vector[i]);
    return bit_cast<Packed>(elements);
  }

  [[nodiscard]] __device__ __forceinline__ Vector<kWidth> unpack() const {
    return Vector<kWidth>::of([&](int i) {
      if constexpr (std::is_same_v<T, float>) {
        return bit_cast<float>(words[i]);
      } else {
        return to_float(T{static_cast<uint16_t>(words[i / 2] >> (i % 2 * 16))});
      }
    });
  }
};

// Hides from the optimiser where a value came from. It would otherwise hoist the address and the
// condition of every piece of every width out of the loops, each into registers of its own.
template <class T>
__device__ __forceinline__ T opaque(T value) {
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(T) == 8) {
    asm volatile("" : "+l"(value));
  } else {
    asm volatile("" : "+r"(value));
  }
#endif
  return value;
}

enum class Access : uint8_t {
  kReadWrite,
  kReadOnly,  // nothing in this kernel writes the memory
};

// The type in which a whole, aligned vector moves.
template <class T, int kWidth>
using WholePiece = std::conditional_t<kWidth * sizeof(T) >= sizeof(uint4), uint4, uint2>;

// Calls `body` with a value of the widest type in which `count` elements at `address` can move.
template <int kWidth, class T, class Body>
__device__ __forceinline__ void with_widest_piece(const T* address, int count, Body&& body) {
  const auto misalignment = static_cast<unsigned>(reinterpret_cast<uintptr_t>(address)) |
                            static_cast<unsigned>(count * sizeof(T));
  if constexpr (kWidth * sizeof(T) >= sizeof(uint4)) {
    if (misalignment % sizeof(uint4) == 0) return body(uint4{});
  }
  if (misalignment % sizeof(uint2) == 0) return body(uint2{});
  body(std::conditional_t<sizeof(T) == 4, unsigned, unsigned short>{});
}

// Loads `count` elements in pieces of one type; the others are 0.
template <class Piece, int kWidth, Access kAccess, class T>
__device__ __forceinline__ Packed<T, kWidth> load_pieces(const T* source, int count) {
  constexpr int kPieces = kWidth * sizeof(T) / sizeof(Piece);
  Piece pieces[kPieces] = {};
  TBE_UNROLL
  for (int i = 0; i < kPieces; ++i) {
    if (i * (kWidth / kPieces) >= count) break;
    const Piece* address = reinterpret_cast<const Piece*>(source) + i;
    pieces[i] = kAccess == Access::kReadWrite ? __ldca(address) : __ldg(address);
  }
  Packed<T, kWidth> packed;
  memcpy(&packed, pieces, sizeof(packed));
  return packed;
}

// Loads the first `count` elements; the others are 0. kIsWhole promises that all of the vector is
// there and aligned, which spares the tests.
template <int kWidth, Access kAccess, bool kIsWhole, class T>
__device__ __forceinline__ Packed<T, kWidth> load_packed(const T* source, int count = kWidth) {
  if constexpr (kIsWhole) {
    return load_pieces<WholePiece<T, kWidth>, kWidth, kAccess>(source, kWidth);
  } else {
    source = opaque(source);
    count = opaque(count);
    Packed<T, kWidth> packed;
    with_widest_piece<kWidth>(source, count, [&](auto piece) {
      packed = load_pieces<decltype(piece), kWidth, kAccess>(source, count);
    });
    return packed;
  }
}

template <class Piece, class T, int kWidth>
__device__ __forceinline__ void store_pieces(T* target, const Packed<T, kWidth>& packed,
                                             int count) {
  constexpr int kPieces = kWidth * sizeof(T) / sizeof(Piece);
  Piece pieces[kPieces];
  memcpy(pieces, &packed, sizeof(packed));
  TBE_UNROLL
  for (int i = 0; i < kPieces; ++i) {
    if (i * (kWidth / kPieces) < count) __stwb(reinterpret_cast<Piece*>(target) + i, pieces[i]);
  }
}

// Stores the first `count` elements, rounded to the nearest. kIsWhole is as for a load.
template <bool kIsWhole, class T, int kWidth>
__device__ __forceinline__ void store_vector(T* target, const Vector<kWidth>& vector,
                                             int count = kWidth) {
  const auto packed = Packed<T, kWidth>::of(vector);
  if constexpr (kIsWhole) {
    store_pieces<WholePiece<T, kWidth>>(target, packed, kWidth);
  } else {
    target = opaque(target);
    count = opaque(count);
    with_widest_piece<kWidth>(
        target, count, [&](auto piece) { store_pieces<decltype(piece)>(target, packed, count); });
  }
}

// Starts to bring the memory into the L2 cache, without holding a register for it.
__device__ __forceinline__ void prefetch([[maybe_unused]] const void* address) {
#ifdef __CUDA_ARCH__
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
#endif
}

}  // namespace tbe::cuda

template <int kWidth>
struct tbe::VectorTraits<tbe::cuda::Vector<kWidth>> {
  static TBE_INLINE cuda::Vector<kWidth> sqrt(const cuda::Vector<kWidth>& value) {
    return cuda::Vector<kWidth>::of([&](int i) { return sqrtf(value[i]); });
  }
};
