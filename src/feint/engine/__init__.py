"""What every attack shares: fast gradients, the pool of live attempts, and the verifier."""

from feint.engine.assembly import Engine, start_engine
from feint.engine.goal import Goal
from feint.engine.oracle import Oracle, Output
from feint.engine.pool import Attempt, Case, Outcome, Plan, Pool, Search
from feint.engine.rows import Rows

__all__ = [
    "Attempt",
    "Case",
    "Engine",
    "Goal",
    "Oracle",
    "Outcome",
    "Output",
    "Plan",
    "Pool",
    "Rows",
    "Search",
    "start_engine",
]
