"""What a random graph may have, and which pairs of those a set of graphs leaves out."""

import random
from itertools import combinations, product

QUADRATIC = ["softmax", "decay", "pointwise"]
KINDS = [*QUADRATIC, "recurrence"]
BATCHES = ["no_batch", "static_batch", "dynamic_batch", "two_batches"]
#: A graph has exactly one of each.
CHOICES = [
    ["f32", "f16", "bf16"],
    KINDS,
    BATCHES,
    ["whole_width", "ragged_width", "wide"],
]
SCORES = ["factor", "softcap", "bias", "slope", "table", "token_bias"]
MASKS = [
    *["causal", "window", "boolean", "patches", "neighbourhood", "documents"],
    *["additive", "finite"],
]
DISTANCES = ["l1_distance", "l2_distance"]
NORMALISERS = ["row_sum", "row_magnitude", "softpick"]
AFTER_SOFTMAX = ["linear_weights", "nonlinear_weights", "two_softmaxes"]
#: A decay that is made of gates, in the quadratic formula.
RUNNING = ["running_sum", "running_product", "running_channels"]
OPTIONS = [
    *["projected", "packed", "constant_weights", "transposed", "grouped", "own_dv"],
    *["own_keys", "static_length", "paged", "append", "append_each", "rope", "qk_norm"],
    *["two_products", *DISTANCES, *SCORES, *MASKS, *NORMALISERS, "by_hand", *AFTER_SOFTMAX],
    *["sink", "logsumexp", "weights", "dropout", "state", "row_epilogue"],
    *["concat", "norm", "gate", "output_projection", *RUNNING],
]
GATES = ["token_gate", "channel_gate"]
OF_RECURRENCES = [*GATES, "delta", "beta", "shared_keys", "sequences", "convolution"]
QUANTIZED = ["quantized_keys", "quantized_values", "quantized_weights"]
FEATURES = [*(name for choice in CHOICES for name in choice), *OPTIONS, *OF_RECURRENCES, *QUANTIZED]
#: These need a matrix of scores, or keys of another length.
NOT_RECURRENT = [
    *["own_keys", "paged", "append", "append_each", "two_products", "weights"],
    *[*DISTANCES, *SCORES, *MASKS],
]

#: The features that only some kinds can have.
KINDS_OF = {
    **{kind: {kind} for kind in KINDS},
    **{name: set(QUADRATIC) for name in NOT_RECURRENT},
    **{name: {"recurrence"} for name in OF_RECURRENCES},
    **{name: {"softmax"} for name in ["sink", "logsumexp", "by_hand", *AFTER_SOFTMAX]},
    **{name: {"softmax", "pointwise"} for name in ["additive", "finite", "dropout"]},
    **{name: {"decay", "pointwise"} for name in ["row_sum", "row_magnitude"]},
    **{name: {"decay"} for name in RUNNING},
    **{"softpick": {"pointwise"}, "state": {"decay", "recurrence"}},
}

#: The pairs that no graph can have. Every other pair must be drawn.
IMPOSSIBLE = {
    frozenset(pair)
    for pairs in [
        *(combinations(choice, 2) for choice in [*CHOICES, DISTANCES, NORMALISERS, GATES, RUNNING]),
        [(x, y) for x, y in combinations(KINDS_OF, 2) if not KINDS_OF[x] & KINDS_OF[y]],
        # A page table has one row for each sequence, and gives K and V a length of their own.
        product(["paged"], ["no_batch", "two_batches", "packed"]),
        product(RUNNING, ["own_keys", "paged", "append", "append_each"]),
        product(["grouped"], [*DISTANCES, "shared_keys"]),
        product(["sequences"], ["no_batch", "dynamic_batch", "two_batches"]),
        [("packed", "own_keys"), ("append", "append_each"), ("by_hand", "sink")],
    ]
    for pair in pairs
}


def pairs_of(features):
    return set(map(frozenset, combinations(features, 2)))


ALL_PAIRS = pairs_of(FEATURES) - IMPOSSIBLE


def draw(seed):
    """Some graphs are bare, and some have most of what they can."""
    generator = random.Random(seed)
    # Recurrences have options of their own, and take every fourth seed. A third are packed.
    kinds, options = (
        (["recurrence"], OPTIONS + OF_RECURRENCES) if seed % 4 == 3 else (QUADRATIC, OPTIONS)
    )
    features = [generator.choice(kinds if choice is KINDS else choice) for choice in CHOICES]
    if seed % 12 == 3:
        features = [x if x not in BATCHES else "static_batch" for x in features] + ["sequences"]
    chance = generator.choice([0.1, 0.25, 0.25, 0.5])
    for option in generator.sample(options, len(options)):
        if generator.random() < chance and not pairs_of([*features, option]) & IMPOSSIBLE:
            features.append(option)
    return {*features, *(name for name in QUANTIZED if generator.random() < chance)}


def cover(seeds):
    """As few of `seeds` as have all their pairs, those that add the most first."""
    pairs = {seed: pairs_of(draw(seed)) for seed in seeds}
    missing, chosen = set().union(*pairs.values()), []
    while missing:
        chosen.append(max(pairs, key=lambda seed: len(pairs[seed] & missing)))
        missing -= pairs[chosen[-1]]
    return chosen


def missing_pairs(seeds):
    drawn = set().union(*(pairs_of(draw(seed)) for seed in seeds))
    return sorted(" with ".join(sorted(pair)) for pair in ALL_PAIRS - drawn)
