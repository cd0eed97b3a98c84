"""One config key: its default, its meaning, the values that it takes, and which commands read it."""

import ast
import math
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import Enum, Flag, auto
from typing import Any

import yaml

from semalign.errors import SemAlignError

AUTO = "auto"

_TRUTH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_KINDS = {bool: "True or False", int: "a whole number", float: "a number", str: "text", tuple: "a list"}


class Scope(Flag):
    """Which commands read a key."""

    TRAIN = auto()  # `train`, with one of our trainers
    FIT = auto()
    EVALUATE = auto()  # `evaluate` and `--eval-only`, where the key may differ from the stored run's
    DASSL = auto()  # Dassl's own trainers, which also read every key of Dassl's config
    DATA = auto()  # the key says which images there are or how they are loaded, so a teacher and its student share it


class Role(Enum):
    """What a report does with runs that differ in a key."""

    METHOD = auto()  # The key marks a row, and `--select` may choose its value.
    ROW = auto()  # The key marks a row, and `--select` never chooses it, as it changes the images or the labels.
    BUDGET = auto()  # A column shares the value. `--select` may choose it, if every method had the same choices.
    TASK = auto()  # A column shares the value, and `--select` never chooses it.
    AXIS = auto()  # Each value gets a column of its own.
    STATED = auto()  # As TASK, but every table states the value, so it is no departure from the paper.


@dataclass(frozen=True)
class Option:
    """The declaration of a config key. All that the commands know about a key, they read from here."""

    default: Any
    help: str
    choices: tuple[Any, ...] = ()
    minimum: float = -math.inf
    maximum: float = math.inf
    item: type = str  # of a list
    changes_result: bool = True  # False: a resumed run may differ in it
    is_location: bool = False  # names a file whose content, not whose place, decides the result
    under_root: bool = False  # that file may also lie under --root
    only_if: tuple[Any, ...] = ()  # another key of the same node, then the values at which this key has an effect
    depends_on_data: bool = False  # also takes `auto`, which the run decides from its images
    scope: Scope = Scope.TRAIN
    role: Role = Role.METHOD
    is_stored: bool = True  # False: the value holds for one command, and the next does not inherit it
    refit_may_change: bool = False  # True: a fit with another value may take the place of the stored one
    for_folders: bool = False  # only the reader of own images honours it

    def parse(self, key: str, value: Any) -> Any:
        """The value in this option's type, from YAML, the command line or Python."""
        if self.depends_on_data and value == AUTO:
            return AUTO
        if self.choices:
            for choice in self.choices:
                if str(choice).lower() == str(value).lower() or choice == parse_scalar(value):
                    return choice
            reason = f" ({self.help})" if len(self.choices) == 1 else ""
            raise SemAlignError(f"{key} cannot be {value!r}. It takes: {', '.join(map(repr, self.choices))}{reason}.")
        kind = type(self.default)
        try:
            if kind is tuple:
                return tuple(self._single(self.item, item) for item in _as_list(value))
            return self._single(kind, value)
        except (ValueError, TypeError, KeyError, OverflowError, RecursionError, yaml.YAMLError):
            bounds = f" from {self.minimum:g}" if self.minimum > -math.inf else ""
            bounds += f" to {self.maximum:g}" if self.maximum < math.inf else ""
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


def parse_scalar(value: Any) -> Any:
    """Text as the number or the switch that YAML takes it for."""
    if isinstance(value, list):
        return [parse_scalar(item) for item in value]
    with suppress(yaml.YAMLError, ValueError, RecursionError):
        if isinstance(value, str) and isinstance(parsed := yaml.safe_load(value), int | float):
            return parsed
    return value


def _as_list(value: Any) -> list[Any]:
    """Typed as in Python or as in YAML. Either way the items stay text, so that `010` is not 8."""
    if not isinstance(value, str):
        return list(value) if isinstance(value, list | tuple) else [value]
    text = value.strip()
    if text[:1] + text[-1:] not in ("()", "[]"):
        return [value] if value else []
    bracketed = f"[{text[1:-1]}]"
    with suppress(ValueError, SyntaxError):
        items = ast.literal_eval(bracketed)
        if all(isinstance(item, str) for item in items):
            return items
    return yaml.load(bracketed, yaml.BaseLoader)


def fixed(value: Any, help: str) -> Option:
    """A key that is honoured at one value only. `help` is the reason that a refusal gives."""
    return Option(value, help, choices=(value,))


def unused(default: Any, help: str = "accepted; changes nothing") -> Option:
    """A key that takes any value of its type, and has no effect."""
    return Option(default, help, changes_result=False)


def under(prefix: str, options: Mapping[str, Option]) -> dict[str, Option]:
    return {f"{prefix}.{key}": option for key, option in options.items()}


def with_fields(options: Mapping[str, Option], **fields: Any) -> dict[str, Option]:
    """The options, each with these fields set, as in `with_fields(options, scope=Scope.FIT)`."""
    return {key: replace(option, **fields) for key, option in options.items()}


def in_scope(options: Mapping[str, Option], scope: Scope) -> dict[str, Option]:
    return {key: option for key, option in options.items() if scope in option.scope}


def is_in_effect(key: str, option: Option, settings: Mapping[str, Any]) -> bool:
    """False if another key switches this one off, as `OPTIM.NAME sgd` does `OPTIM.ADAM_BETA1`."""
    if not option.only_if:
        return True
    switch, *values = option.only_if
    return settings.get(f"{key.rpartition('.')[0]}.{switch}", values[0]) in values


def without(options: Mapping[str, Option], *keys: str) -> dict[str, Option]:
    return {key: option for key, option in options.items() if key not in keys}
