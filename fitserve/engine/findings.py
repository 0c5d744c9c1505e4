"""What the proof of a load found out, for those who serve with it."""

from typing import NamedTuple

from fitserve.engine.batch_cost import BatchCost


class Findings(NamedTuple):
    rolls_back: bool  # whether the cache can be cut back, even without copies of its state
    batch_cost: BatchCost
