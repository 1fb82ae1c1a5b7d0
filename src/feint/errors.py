"""The one error that Feint raises for input it cannot use."""

from collections.abc import Iterable
from difflib import get_close_matches


class FeintError(ValueError):
    """A problem that the caller can mend. The message is one plain sentence."""


def unknown(kind: str, name: object, known: Iterable[str]) -> FeintError:
    choices = list(known)
    if len(choices) > 16:
        choices = get_close_matches(str(name), choices, n=5, cutoff=0.3) or choices[:5]
        return FeintError(f"There is no {kind} {name!r}; the nearest are {', '.join(choices)}.")
    return FeintError(f"There is no {kind} {name!r}; choose from {', '.join(choices) or 'none'}.")


def one_line(error: BaseException) -> str:
    """Another library's error, fit to end one of our sentences."""
    lines = str(error).strip().splitlines()
    return (lines[0] if lines else type(error).__name__).rstrip(".")
