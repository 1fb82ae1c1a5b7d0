"""Frozen, checked settings that can be written as text: ``fb-pgd:steps=100,targets=50``."""

import math
import types
import typing
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from fractions import Fraction
from functools import cache
from numbers import Integral, Real
from typing import Any, ClassVar, Literal, TypeVar

from feint.errors import FeintError, unknown


def number(value: str | float, what: str) -> float:
    """A finite number, which text may give as a fraction such as ``8/255``."""
    try:
        parts = [float(Fraction(part)) for part in str(value).split("/", 1)]
        return parts[0] / parts[1] if len(parts) == 2 else parts[0]
    except (ValueError, ZeroDivisionError, OverflowError):
        raise FeintError(
            f"{what} must be a number such as 0.031 or 8/255, not {value!r}."
        ) from None


def within(default: Any, low: float, high: float = math.inf) -> Any:
    """A numeric setting with inclusive bounds."""
    return field(default=default, metadata={"range": (low, high)})


@dataclass(frozen=True)
class Settings:
    """Base of attacks and defences. Values given as text are converted to the field's type."""

    name: ClassVar[str]

    def __post_init__(self) -> None:
        kinds = _annotations(type(self))  # type: ignore[arg-type]
        for setting in fields(self):
            what = f"The {self.name} setting {setting.name}"
            value = _convert(getattr(self, setting.name), kinds[setting.name], what)
            low, high = setting.metadata.get("range", (None, None))
            if low is not None and value is not None and not low <= value <= high:
                limits = f"at least {low:g}" if high == math.inf else f"from {low:g} to {high:g}"
                raise FeintError(f"{what} must be {limits}, not {value}.")
            object.__setattr__(self, setting.name, value)

    def values(self) -> dict[str, Any]:
        return {setting.name: getattr(self, setting.name) for setting in fields(self)}

    def __str__(self) -> str:
        changed = [
            f"{setting.name}={getattr(self, setting.name)}"
            for setting in fields(self)
            if getattr(self, setting.name) != setting.default
        ]
        return f"{self.name}:{','.join(changed)}" if changed else self.name


S = TypeVar("S", bound=Settings)


def parse(text: str, known: Mapping[str, type[S]], kind: str) -> S:
    name, _, rest = (part.strip() for part in text.partition(":"))
    if name.lower() not in known:
        raise unknown(kind, name, known)
    chosen = known[name.lower()]
    names = [setting.name for setting in fields(chosen)]
    values = {}
    for pair in filter(None, rest.split(",")):
        key, _, value = (part.strip() for part in pair.partition("="))
        key = key.replace("-", "_")
        if key not in names:
            raise unknown(f"{name} setting", key, names)
        values[key] = value
    return chosen(**values)


@cache
def _annotations(owner: type) -> dict[str, Any]:
    return typing.get_type_hints(owner)


def _convert(value: Any, kind: Any, what: str) -> Any:
    if typing.get_origin(kind) in (types.UnionType, typing.Union):
        return None if value is None else _convert(value, typing.get_args(kind)[0], what)
    if typing.get_origin(kind) is Literal:
        if value not in typing.get_args(kind):
            raise FeintError(f"{what} must be {' or '.join(typing.get_args(kind))}, not {value!r}.")
    elif kind is bool:
        if str(value).lower() not in ("true", "false"):
            raise FeintError(f"{what} must be true or false, not {value!r}.")
        return str(value).lower() == "true"
    elif kind is int:
        if not isinstance(value, Integral) and not str(value).removeprefix("-").isdecimal():
            raise FeintError(f"{what} must be a whole number, not {value!r}.")
        return int(value)
    elif kind is float:
        return number(float(value) if isinstance(value, Real) else value, what)
    return value
