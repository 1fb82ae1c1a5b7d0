from dataclasses import dataclass
from feint.attacks.minimal.base import MinimalAttack
@dataclass(frozen=True)
class MinimalAuto(MinimalAttack):
    name = "auto"
