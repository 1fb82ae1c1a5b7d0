"""What every attack shares: fast gradients, the pool of live attempts, and the verifier."""

from feint.engine.assembly import Engine, start_engine
from feint.engine.attempts import Attempt, Case, Generators, Outcome, Plan, Search
from feint.engine.goal import Goal
from feint.engine.oracle import Oracle, Output
from feint.engine.pool import Pool
from feint.engine.rows import Rows

__all__ = [
    "Attempt",
    "Case",
    "Engine",
    "Generators",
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
