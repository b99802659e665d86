"""How a router turns logits into choices. csrc/routing has the same numbers and fields."""

from __future__ import annotations

import enum
from typing import NamedTuple

from torch import Tensor

# Added to a norm before dividing by it, so that scores that have all underflowed give zeros.
NORM_EPSILON = 1e-20
REPLICA_STEP = 23333


class Scoring(enum.IntEnum):
    IDENTITY = 0
    SOFTMAX = 1
    SIGMOID = 2
    SQRT_SOFTPLUS = 3


class RankBy(enum.IntEnum):
    """What the selection bias is added to, to make the key that experts are ranked by."""

    LOGITS = 0
    SCORES = 1
    ROUNDED_SCORES = 2  # as they are returned, so they must be kept


class Weighting(NamedTuple):
    """A chosen expert's weight is its score, over the `norm`-norm of the chosen scores (0: none), times `scale`."""

    scoring: int = Scoring.IDENTITY.value
    norm: float = 0.0
    scale: float = 1.0


class Selection(NamedTuple):
    """The `top_k` best keys within the `top_groups` best of `groups` equal runs of experts.

    A run is as good as the sum of its `group_top_k` (1 or 2) best keys.
    """

    top_k: int
    rank_by: int = RankBy.LOGITS.value
    groups: int = 1
    top_groups: int = 1
    group_top_k: int = 1


class Counting(NamedTuple):
    """The counts are int32 [1 + sequences, E]: each expert's slots in the whole batch, and then in each sequence."""

    sequences: int = 0  # divides T, or is 0
    interleaved: bool = False  # the tokens are [length, sequences], not [sequences, length]


class Losses(NamedTuple):
    """The weights of the losses of functional/_balancing.py, whose gradients the gate's backward pass adds."""

    batch: float = 0.0
    sequence: float = 0.0
    z: float = 0.0


class RankShare(NamedTuple):
    """Consecutive runs of `run` experts are dealt to the `ranks` in turn, and `rank` numbers its own from 0."""

    run: int
    rank: int
    ranks: int


class Replicas(NamedTuple):
    """Expert e has the copies `ids[e, :counts[e]]`. Token t takes number `(first + REPLICA_STEP * t) % counts[e]`."""

    ids: Tensor
    counts: Tensor
    first: int
