// The CUDA back end's calls; see Backend for what they compute.
#pragma once

#include "launch.cuh"

namespace tbe::cuda {

void lookup(const Stream& stream, const Batch& batch, const ReadOptions& read,
            const BoundsCheck& check);

std::unique_ptr<Grouping> lookup_and_group(const Stream& stream, const Batch& batch,
                                           const ReadOptions& read, const BoundsCheck& check,
                                           const SavedRate& rate);

void update(const Stream& stream, const Batch& batch, float max_gradient,
            const UpdateOptions& options);

void sparse_gradient(const Stream& stream, const Batch& batch, float max_gradient,
                     const SparseGradientOptions& options);

void sample_weight_gradient(const Stream& stream, const Batch& batch, float max_gradient,
                            const ReadOptions& read, const bool* wanted, float* gradient);

Faults repair(const Stream& stream, const Batch& batch, bool reports_faults,
              const RepairedIds& result);

void pack_features(const Stream& stream, const std::vector<FeatureIds>& features);

void bucketize(const Stream& stream, const Batch& batch, const Bucketing& bucketing,
               const Buckets& result);

void copy_words(const Stream& stream, const std::vector<WordCopy>& copies);

void unpack_outputs(const Stream& stream, const OutputParts& parts);

void pack_gradients(const Stream& stream, const OutputParts& parts, float factor);

void apply_decay(const Stream& stream, const PendingDecay& pending);

SlotCopy::Finish copy_slots(const Stream& stream, const SlotCopy& copy);

const DeviceCacheCalls& device_cache_calls();

}  // namespace tbe::cuda
