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
from feint.attacks.minimal import (
    CWL2,
    DDN,
    IFGSM,
    AhoLambda,
    MinimalAttack,
    MinimalAuto,
    PerCAL,
    PerCCW,
)

__all__ = [
    "APGDCE",
    "APGDT",
    "CW",
    "CWL2",
    "DDN",
    "FABT",
    "FBPGD",
    "FGSM",
    "IFGSM",
    "PGD",
    "AhoLambda",
    "Auto",
    "AutoAttack",
    "BoundedAttack",
    "MinimalAttack",
    "MinimalAuto",
    "PerCAL",
    "PerCCW",
    "Square",
]
