#include "emulator/launch.h"

#include <algorithm>
#include <vector>

#include "device.h"
#include "emulator/emulator.h"
#include "emulator/streams.h"
#include "shared_memory.h"
#include "text.h"

namespace tbe::emulator::detail {
namespace {

constexpr dim3 kMaxGrid(INT32_MAX, 65535, 65535);
constexpr dim3 kMaxBlock(1024, 1024, 64);
constexpr size_t kMaxParameterBytes = 32764;

void check_extent(const char* what, dim3 extent, dim3 limit) {
  if (extent.x == 0 || extent.y == 0 || extent.z == 0) {
    throw Fault(concat("invalid launch: the ", what, " ", format_xyz(extent), " is empty"));
  }
  if (extent.x > limit.x || extent.y > limit.y || extent.z > limit.z) {
    throw Fault(concat("invalid launch: the ", what, " ", format_xyz(extent), " exceeds ",
                       format_xyz(limit)));
  }
}

void check_amount(const char* what, size_t amount, size_t limit) {
  if (amount > limit) {
    throw Fault(concat("invalid launch: ", amount, " ", what, " exceed the limit of ", limit));
  }
}

void check_limits(const cudaLaunchConfig_t& config, size_t parameter_bytes) {
  const dim3 block = config.blockDim;
  check_extent("grid", config.gridDim, kMaxGrid);
  check_extent("block", block, kMaxBlock);
  check_amount("threads per block", size_t{block.x} * block.y * block.z, kMaxThreadsPerBlock);
  check_amount("bytes of shared memory", config.dynamicSmemBytes, kMaxSharedBytes);
  check_amount("bytes of parameters", parameter_bytes, kMaxParameterBytes);
}

std::vector<uint3> shuffled_blocks(dim3 grid, Random& random) {
  std::vector<uint3> blocks;
  blocks.reserve(size_t{grid.x} * grid.y * grid.z);
  for (unsigned z = 0; z < grid.z; ++z) {
    for (unsigned y = 0; y < grid.y; ++y) {
      for (unsigned x = 0; x < grid.x; ++x) blocks.push_back({x, y, z});
    }
  }
  std::shuffle(blocks.begin(), blocks.end(), random);
  return blocks;
}

void run_grid(const cudaLaunchConfig_t& config, const std::function<void()>& run_thread) {
  Device& gpu = device();
  built_ins.grid_dim = config.gridDim;
  built_ins.block_dim = config.blockDim;
  const SharedMemory shared_memory(config.dynamicSmemBytes);
  for (const uint3 index : shuffled_blocks(config.gridDim, gpu.random)) {
    built_ins.block_index = index;
    gpu.traffic.begin_block();
    shared_memory.begin_block();
    gpu.block.run(run_thread);
    shared_memory.end_block();
  }
}

}  // namespace

void launch(const cudaLaunchConfig_t& config, const void* kernel, std::vector<char> parameters,
            std::function<void()> run_thread) {
  const std::scoped_lock lock(device().mutex);
  check_limits(config, parameters.size());
  ++device().counters.launches;
  enqueue(config.stream,
          [config, kernel, parameters = std::move(parameters), run_thread = std::move(run_thread)] {
            const Launch seen = {kernel, parameters.data(), static_cast<int64_t>(parameters.size()),
                                 config.gridDim.x, config.blockDim.x};
            if (device().observer != nullptr) device().observer(&seen);
            run_grid(config, run_thread);
          });
}

}  // namespace tbe::emulator::detail
