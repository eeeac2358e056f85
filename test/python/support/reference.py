"""What a table-batched embedding computes, in plain float64 PyTorch.

It shares no code with the library. Options have the module's names and defaults, and enum
members are told apart by name, so that FBGEMM's serve as well as ours.
"""

from dataclasses import dataclass

import torch

PADDING = -1

# Each optimizer's states in their public order, and what one value of each belongs to.
STATES = {
    "EXACT_SGD": {},
    "EXACT_ADAGRAD": {"momentum1": "element"},
    "EXACT_ROWWISE_ADAGRAD": {"momentum1": "row"},
    "ADAM": {"momentum1": "element", "momentum2": "element"},
    "PARTIAL_ROWWISE_ADAM": {"momentum1": "element", "momentum2": "row"},
    "LAMB": {"momentum1": "element", "momentum2": "element"},
    "PARTIAL_ROWWISE_LAMB": {"momentum1": "element", "momentum2": "row"},
    "LARS_SGD": {"momentum1": "element"},
    "FTRL": {"momentum1": "element", "momentum2": "element"},
    "RMSPROP": {"momentum1": "element"},
    "NONE": {},
}


@dataclass
class Lookup:
    """One forward call, with what its backward call needs."""

    output: torch.Tensor
    ids: list[torch.Tensor]  # per feature, the rows that were read
    rows: list[torch.Tensor]  # and their values, as leaves of the output's graph
    per_sample_weights: torch.Tensor
    learning_rate: float
    bad_inputs: int


@dataclass
class Gradients:
    ids: list[torch.Tensor]  # per table, the distinct rows that were read, sorted
    rows: list[torch.Tensor]  # and the summed gradient of each
    per_sample_weights: torch.Tensor


def repair_offsets(offsets, id_count):
    """Returns offsets that are in range and never decrease, and how many were bad."""
    repaired = offsets.clamp(0, id_count).cummax(0).values
    bad = repaired != offsets
    bad[0] |= offsets[0] != 0
    bad[-1] |= offsets[-1] != id_count
    return repaired, int(bad.sum())


def repair_indices(indices, row_count):
    """Returns indices that are rows or padding, and how many were bad."""
    bad = (indices < PADDING) | (indices >= row_count)
    return indices.masked_fill(bad, 0 if row_count else PADDING), int(bad.sum())


def rank_major(pooled, batch_sizes):
    blocks = [bags.split(sizes) for bags, sizes in zip(pooled, batch_sizes, strict=True)]
    return torch.cat([block.flatten() for rank in zip(*blocks, strict=True) for block in rank])


def norm(rows):
    return rows.norm(dim=1, keepdim=True)


class Reference:
    def __init__(
        self,
        weights,
        *,
        feature_table_map=None,
        pooling_mode=None,
        optimizer=None,
        learning_rate=0.01,
        eps=1e-8,
        beta1=0.9,
        beta2=0.999,
        momentum=0.9,
        eta=0.001,
        ftrl_l1=0.0,
        ftrl_l2=0.0,
        alpha=0.99,
        initial_accumulator_value=0.0,
        weight_decay=0.0,
        weight_decay_mode=None,
        global_weight_decay=None,
        gradient_clipping=False,
        max_gradient=1.0,
        max_norm=0.0,
    ):
        self.weights = [table.detach().to("cpu", torch.float64, copy=True) for table in weights]
        self.feature_table_map = feature_table_map or list(range(len(weights)))
        self.pooling = getattr(pooling_mode, "name", "SUM")
        self.optimizer = getattr(optimizer, "name", "EXACT_SGD")
        self.decay_mode = getattr(weight_decay_mode, "name", "NONE")
        self.start_iter = getattr(global_weight_decay, "start_iter", 0)
        self.lower_bound = getattr(global_weight_decay, "lower_bound", 0.0)
        self.learning_rate, self.weight_decay, self.eps = learning_rate, weight_decay, eps
        self.beta1, self.beta2, self.momentum, self.eta = beta1, beta2, momentum, eta
        self.ftrl_l1, self.ftrl_l2, self.alpha = ftrl_l1, ftrl_l2, alpha
        self.max_gradient = max_gradient if gradient_clipping else torch.inf
        self.max_norm = max_norm
        self.states = [self._new_states(table, initial_accumulator_value) for table in self.weights]
        self.updates = 0

    def _new_states(self, table, value):
        shapes = {"element": table.shape, "row": table.shape[:1]}
        states = {
            name: table.new_full(shapes[per], value) for name, per in STATES[self.optimizer].items()
        }
        if self.optimizer == "FTRL":
            states["momentum1"].zero_()  # only the sum of squares starts at the value
        if self.decay_mode == "DECOUPLE_GLOBAL":
            states["prev_iter"] = torch.zeros(len(table), dtype=torch.int64)
        return states

    @property
    def step(self):
        return self.updates + 1

    def forward(
        self,
        indices,
        offsets,
        per_sample_weights=None,
        feature_requires_grad=None,
        batch_size_per_feature_per_rank=None,
    ):
        indices = indices.long()
        offsets, bad_inputs = repair_offsets(offsets.long(), len(indices))
        features = len(self.feature_table_map)
        batch_sizes = (
            batch_size_per_feature_per_rank or [[(len(offsets) - 1) // features]] * features
        )
        if per_sample_weights is None:
            per_sample_weights = torch.ones(len(indices))
        per_sample_weights = per_sample_weights.detach().double().requires_grad_()

        feature_ids, feature_rows, positions, pooled = [], [], [], []
        first_bag = 0
        for feature, table in enumerate(self.feature_table_map):
            bag_count = sum(batch_sizes[feature])
            bounds = offsets[first_bag : first_bag + bag_count + 1]
            first_bag += bag_count
            lengths = bounds.diff()
            bag = torch.repeat_interleave(lengths)
            position = torch.arange(bounds[0], bounds[-1])
            ids, bad_indices = repair_indices(indices[position], len(self.weights[table]))
            bad_inputs += bad_indices
            ids, bag, position = (each[ids != PADDING] for each in (ids, bag, position))

            rows = self._decayed_rows(table, ids, self.learning_rate).requires_grad_()
            scale = per_sample_weights[position]
            if feature_requires_grad is not None and not feature_requires_grad[feature]:
                scale = scale.detach()
            bags = rows.new_zeros(bag_count, rows.shape[1]).index_add(0, bag, scale[:, None] * rows)
            pooled.append(bags / lengths.clamp(min=1)[:, None] if self.pooling == "MEAN" else bags)
            feature_ids.append(ids)
            feature_rows.append(rows)
            positions.append(position)

        if self.pooling == "NONE":
            rows = torch.cat(feature_rows)
            zeros = rows.new_zeros(len(indices), rows.shape[1])
            output = zeros.index_copy(0, torch.cat(positions), rows)
        elif batch_size_per_feature_per_rank:
            output = rank_major(pooled, batch_sizes)
        else:
            output = torch.cat(pooled, dim=1)
        return Lookup(
            output, feature_ids, feature_rows, per_sample_weights, self.learning_rate, bad_inputs
        )

    def backward(self, lookup, output_gradient):
        """Updates each row that was looked up, once, and returns the gradients."""
        gradients = self._gradients(lookup, output_gradient)
        if self.optimizer != "NONE":
            for table, ids in enumerate(gradients.ids):
                self._update(table, ids, gradients.rows[table], lookup.learning_rate)
            self.updates += 1
        return gradients

    def apply_pending_weight_decay(self):
        for table, states in enumerate(self.states):
            ids = states["prev_iter"].nonzero().flatten()
            factor = self._missed_decay(table, ids, self.learning_rate)
            self.weights[table][ids] *= factor
            states["prev_iter"][ids] = self.updates

    def _gradients(self, lookup, output_gradient):
        *per_feature, per_sample = torch.autograd.grad(
            lookup.output,
            [*lookup.rows, lookup.per_sample_weights],
            output_gradient.double().clamp(-self.max_gradient, self.max_gradient),
            retain_graph=True,
            materialize_grads=True,
        )
        gradients = Gradients([], [], per_sample.detach())
        for table, weights in enumerate(self.weights):
            summed = torch.zeros_like(weights)
            was_read = torch.zeros(len(weights), dtype=torch.bool)
            for feature, its_table in enumerate(self.feature_table_map):
                if its_table == table:
                    summed.index_add_(0, lookup.ids[feature], per_feature[feature].detach())
                    was_read[lookup.ids[feature]] = True
            gradients.ids.append(was_read.nonzero().flatten())
            gradients.rows.append(summed[was_read])
        return gradients

    def _decays_globally(self):
        started = self.step >= self.start_iter
        return self.decay_mode == "DECOUPLE_GLOBAL" and started

    def _missed_decay(self, table, ids, lr):
        prev_iter = self.states[table]["prev_iter"][ids, None]
        missed_steps = (self.step - prev_iter - 1).clamp(min=0).double()
        factor = ((1 - lr * self.weight_decay) ** missed_steps).clamp(min=self.lower_bound)
        return factor.masked_fill(prev_iter == 0, 1.0)

    def _decayed_rows(self, table, ids, lr):
        rows = self.weights[table][ids]
        return rows * self._missed_decay(table, ids, lr) if self._decays_globally() else rows

    def _update(self, table, ids, g, lr):
        stored = self.states[table]
        names = STATES[self.optimizer]
        # A per-row state becomes a column, to broadcast against the rows.
        state = [
            stored[n][ids, None] if per == "row" else stored[n][ids] for n, per in names.items()
        ]
        w = self._decayed_rows(table, ids, lr)

        if self.optimizer == "LARS_SGD":
            w, state = self._lars(w, g, lr, *state)
        elif self.optimizer == "FTRL":
            w, state = self._ftrl(w, g, lr, *state)
        elif self.optimizer.endswith(("ADAM", "LAMB")):
            w, state = self._adam_or_lamb(w, g, lr, *state)
        else:
            w, state = self._sgd_adagrad_or_rmsprop(w, g, lr, *state)
        if self.max_norm > 0:
            w = w * (self.max_norm / norm(w)).clamp(max=1)

        self.weights[table][ids] = w
        for name, value in zip(names, state, strict=True):
            stored[name][ids] = value.squeeze(1) if names[name] == "row" else value
        if self._decays_globally():
            stored["prev_iter"][ids] = self.step

    def _squares(self, g):
        return g.square().mean(dim=1, keepdim=True) if "ROWWISE" in self.optimizer else g.square()

    def _sgd_adagrad_or_rmsprop(self, w, g, lr, m=None):
        if self.decay_mode == "L2":
            g = g + self.weight_decay * w
        elif self.decay_mode != "NONE":
            w = w * (1 - lr * self.weight_decay)
        if m is None:
            return w - lr * g, []
        if self.optimizer == "RMSPROP":
            m = self.alpha * m + (1 - self.alpha) * g.square()
        else:
            m = m + self._squares(g)
        return w - lr * g / (m.sqrt() + self.eps), [m]

    def _adam_or_lamb(self, w, g, lr, m, v):
        m = self.beta1 * m + (1 - self.beta1) * g
        v = self.beta2 * v + (1 - self.beta2) * self._squares(g)
        m_hat, v_hat = m / (1 - self.beta1**self.step), v / (1 - self.beta2**self.step)
        r = m_hat / (v_hat.sqrt() + self.eps) + self.weight_decay * w
        if self.optimizer.endswith("LAMB"):
            r = r * torch.where((norm(w) > 0) & (norm(r) > 0), norm(w) / norm(r), 1.0)
        return w - lr * r, [m, v]

    def _lars(self, w, g, lr, m):
        trust = self.eta * norm(w) / (norm(g) + self.weight_decay * norm(w))
        trust = torch.where((norm(w) > 0) & (norm(g) > 0), trust, 1.0)
        m = self.momentum * m + lr * trust * (g + self.weight_decay * w)
        return w - m, [m]

    def _ftrl(self, w, g, lr, z, n):
        if self.decay_mode == "L2":
            g = g + self.weight_decay * w
        z = z + lr * g - ((n + g.square()).sqrt() - n.sqrt()) * w
        n = n + g.square()
        w = (z.sign() * lr * self.ftrl_l1 - z) / (n.sqrt() + self.eps + lr * self.ftrl_l2)
        return torch.where(z.abs() <= lr * self.ftrl_l1, 0.0, w), [z, n]
