// Compiled once per instruction set, with TBE_CPU_TARGET and TBE_CPU_LANES set to match.
#include "cpu/backward_kernels.h"
#include "cpu/first_weights_kernel.h"
#include "cpu/forward_kernels.h"

namespace tbe::cpu::TBE_CPU_TARGET {

extern const Kernels kKernels = {pool,        dot, pack, sum_entries, update_rows, write_gradients,
                                 draw_weights};

}  // namespace tbe::cpu::TBE_CPU_TARGET
