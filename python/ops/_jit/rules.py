"""The host model's rules, as `allow` names them."""

from __future__ import annotations

from collections.abc import Iterable

# As in csrc/sim/violation.cpp.
NAMES = (
    *("alignment", "overflow", "field", "type", "overlap", "placement", "global-bounds"),
    *("uninitialised", "race", "cache", "flag", "queue", "deadlock", "launch", "undocumented"),
    "assertion",
)


class ViolationWarning(UserWarning):
    """A kernel broke a rule that `allow` names, and the launch went on."""


def waived(allow: Iterable[str]) -> str:
    """In the form that the model takes."""
    if isinstance(allow, str) or not isinstance(allow, Iterable):
        raise TypeError(f"allow must be a sequence of rules, got {allow!r}")
    rules = list(allow)
    for rule in rules:
        if rule not in NAMES:
            raise ValueError(f"there is no rule called {rule!r}; there are {', '.join(NAMES)}")
    return "".join(f" {rule} " for rule in rules)
