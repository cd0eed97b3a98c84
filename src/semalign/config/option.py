"""One config key: its default, its meaning, and the values that it takes."""

import ast
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from semalign.errors import SemAlignError

_TRUTH = {"true": True, "false": False}
_KINDS = {bool: "True or False", int: "a whole number", float: "a number", str: "text", tuple: "a list"}


@dataclass(frozen=True)
class Option:
    default: Any
    help: str
    choices: tuple[Any, ...] = ()
    minimum: float = -math.inf
    maximum: float = math.inf
    item: type = str  # of a list
    changes_result: bool = True  # False: a resumed run may differ in it
    is_location: bool = False  # names a file whose content, not whose place, decides the result

    def parse(self, key: str, value: Any) -> Any:
        """The value in this option's type, from YAML, the command line or Python."""
        if self.choices:
            for choice in self.choices:
                if str(choice).lower() == str(value).lower() or choice == value:
                    return choice
            raise SemAlignError(f"{key} cannot be {value!r}. It takes: {', '.join(map(repr, self.choices))}.")
        kind = type(self.default)
        try:
            if kind is tuple:
                return tuple(self._single(self.item, item) for item in _as_list(value))
            return self._single(kind, value)
        except (ValueError, TypeError, KeyError, SyntaxError, OverflowError):
            bounds = f" from {self.minimum:g}" * (self.minimum > -math.inf)
            bounds += f" to {self.maximum:g}" * (self.maximum < math.inf)
            raise SemAlignError(f"{key} must be {_KINDS[kind]}{bounds}, not {value!r}.") from None

    def _single(self, kind: type, value: Any) -> Any:
        if kind is bool:
            return _TRUTH[str(value).lower()]
        if kind is str:
            if not isinstance(value, str | int | os.PathLike) or isinstance(value, bool):
                raise TypeError
            return str(value)
        number = float(str(value))
        if not (math.isfinite(number) and self.minimum <= number <= self.maximum and kind(number) == number):
            raise ValueError
        return kind(number)


def _as_list(value: Any) -> list[Any]:
    if isinstance(value, str) and value.lstrip().startswith(("(", "[")):
        value = ast.literal_eval(value.strip())
    return list(value) if isinstance(value, list | tuple) else [value]


def fixed(value: Any, help: str) -> Option:
    """A key of Dassl's or a peer's that we honour at one value only."""
    return Option(value, help, choices=(value,))


def unused(default: Any, help: str = "accepted; changes nothing") -> Option:
    return Option(default, help, changes_result=False)


def under(prefix: str, options: Mapping[str, Option]) -> dict[str, Option]:
    return {f"{prefix}.{key}": option for key, option in options.items()}
