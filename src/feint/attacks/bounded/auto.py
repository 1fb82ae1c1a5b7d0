from dataclasses import dataclass
from feint.attacks.bounded.base import BoundedAttack
@dataclass(frozen=True)
class Auto(BoundedAttack):
    name = "auto"
