#pragma once

#include "scratch.cuh"

namespace tbe::cuda {

// Items on the device, each of which is some units of work. The units are numbered across all.
template <class Item>
struct WorkList {
  const Item* items = nullptr;
  const int64_t* first_units = nullptr;
  int64_t count;
  int64_t units = 0;

  template <class Units>
  WorkList(const std::vector<Item>& all, Scratch& scratch, Units&& units_of)
      : count(static_cast<int64_t>(all.size())) {
    std::vector<int64_t> firsts;
    firsts.reserve(all.size());
    for (const Item& item : all) {
      firsts.push_back(units);
      units += units_of(item);
    }
    scratch.upload(all, &items);
    scratch.upload(firsts, &first_units);
  }

  // Returns the item of that unit, and makes `unit` count from the item's first.
  __device__ __forceinline__ Item find(int64_t& unit) const {
    const int64_t index = last_not_above(count, unit, [&](int64_t i) { return first_units[i]; });
    unit -= first_units[index];
    return items[index];
  }
};

}  // namespace tbe::cuda
