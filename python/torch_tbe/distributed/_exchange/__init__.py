"""What travels in a step: ids go to their shards, and sums come back.

As in TorchRec, a sharding has three parts: the input dist, a lookup, and the output dist. The
lookup is the shards' own business. They only ever sum bags, in FP32: a sequence is bags of one id,
and the rank that owns a batch divides by a bag's length, which it alone knows.
"""
