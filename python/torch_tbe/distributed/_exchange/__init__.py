"""What travels in a step: a header, then ids to their shards, sums back, and their gradient.

As in TorchRec, a sharding has three parts: the input dist, a lookup, and the output dist. The
lookup is the shards' own business. They only ever sum bags: a sequence is bags of one id, and the
rank that owns a batch divides by a bag's length, which it alone knows. Each message serves all
tables, and what a rank asks of itself is in none.
"""
