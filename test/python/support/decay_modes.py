"""The weight decay modes that each optimizer takes, as docs/semantics.md lists them."""

from torch_tbe import OptimType, WeightDecayMode

NONE, L2, DECOUPLE, GLOBAL = DECAY_MODES = [
    WeightDecayMode[name] for name in ("NONE", "L2", "DECOUPLE", "DECOUPLE_GLOBAL")
]
DECAY_CHOSEN_BY_MODE = [
    OptimType.EXACT_SGD,
    OptimType.EXACT_ADAGRAD,
    OptimType.EXACT_ROWWISE_ADAGRAD,
    OptimType.RMSPROP,
]
DECAY_NEEDS_A_MODE = [*DECAY_CHOSEN_BY_MODE, OptimType.FTRL, OptimType.NONE]
ACCEPTED_MODES = {
    **dict.fromkeys(DECAY_CHOSEN_BY_MODE, DECAY_MODES),
    OptimType.ADAM: [NONE, DECOUPLE, GLOBAL],
    OptimType.PARTIAL_ROWWISE_ADAM: [NONE, DECOUPLE, GLOBAL],
    OptimType.LAMB: [NONE, DECOUPLE],
    OptimType.PARTIAL_ROWWISE_LAMB: [NONE, DECOUPLE],
    OptimType.LARS_SGD: [NONE, L2],
    OptimType.FTRL: [NONE, L2],
    OptimType.NONE: [NONE],
}
