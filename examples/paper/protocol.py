"""How many runs are made, and when each stops.

Our copy of the paper lacks its protocol, so these are our choices.
"""

from typing import NamedTuple

GTOL = 1e-6
WEIGHT_LIMIT = 0.5


class Protocol(NamedTuple):
    starts: int
    max_iters: int


# The two 45-unit networks would need hours from 15 starts.
FULL = {
    1: Protocol(starts=15, max_iters=100_000),
    2: Protocol(starts=3, max_iters=100_000),
    3: Protocol(starts=15, max_iters=100_000),
    4: Protocol(starts=3, max_iters=100_000),
}
QUICK = {
    1: Protocol(starts=3, max_iters=100_000),
    2: Protocol(starts=3, max_iters=2_000),
    3: Protocol(starts=3, max_iters=10_000),
    4: Protocol(starts=3, max_iters=2_000),
}
