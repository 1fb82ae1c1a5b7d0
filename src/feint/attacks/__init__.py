"""Attacks as frozen settings. Pass them, or their names, to ``evaluate`` and ``minimize``."""

from feint.attacks.bounded import (
    APGDCE,
    APGDT,
    CW,
    FABT,
    FBPGD,
    FGSM,
    PGD,
    Auto,
    AutoAttack,
    BoundedAttack,
    Square,
)

__all__ = [
    "APGDCE",
    "APGDT",
    "CW",
    "FABT",
    "FBPGD",
    "FGSM",
    "PGD",
    "Auto",
    "AutoAttack",
    "BoundedAttack",
    "Square",
]
