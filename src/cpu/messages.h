#pragma once

#include "cpu/kernels.h"

namespace tbe::cpu {

void copy_words(const std::vector<WordCopy>& copies);
void unpack_outputs(const Kernels& kernels, const OutputParts& parts, Runtime& runtime);
void pack_gradients(const Kernels& kernels, const OutputParts& parts, float factor,
                    Runtime& runtime);

}  // namespace tbe::cpu
