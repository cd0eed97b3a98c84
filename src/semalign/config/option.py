"""`Option`, the declaration of one config key, and helpers for building tables of options."""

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

_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_TYPE_NAMES = {bool: "True or False", int: "a whole number", float: "a number", str: "text"}
_LIST_TYPE_NAMES: dict[type, str] = {int: "a list of whole numbers", float: "a list of numbers"}


class Scope(Flag):
    """The commands that read a key."""

    TRAIN = auto()  # `train`, with one of this package's trainers or a user's method
    FIT = auto()  # `fit`
    EVALUATE = auto()  # `evaluate` and `--eval-only`, where the value may differ from the stored run's
    DASSL = auto()  # Dassl's own trainers, which also read every key of Dassl's config
    DATA = auto()  # The key selects or loads images, so a student in distillation inherits it from its teacher.


class Role(Enum):
    """How `semalign report` treats runs that differ in a key."""

    METHOD = auto()  # Each value gets its own row, and `--select` may choose among the values.
    ROW = auto()  # Each value gets its own row, but `--select` never chooses: the key changes the images or the labels.
    BUDGET = auto()  # The runs of a column must agree. `--select` may choose, if every method had the same choices.
    TASK = auto()  # The runs of a column must agree, and `--select` never chooses.
    AXIS = auto()  # Each value gets its own column.
    STATED = auto()  # Like TASK, but every table states the value, so it is not listed as an override.


@dataclass(frozen=True)
class Option:
    """The declaration of a config key: its default, its meaning, its valid values and the commands that read it.

    A method's own keys seldom need more than the first five fields, as in
    `Option(0.5, "Temperature that sharpens the targets.", minimum=0.01)`.

    Attributes:
        default: The default value. Its type (bool, int, float, str, or tuple for a list) is the key's type.
        help: A sentence or two on what the key means, for the config reference.
        choices: If not empty, the only valid values.
        minimum: The smallest valid value of a number, or of each number in a list.
        maximum: The largest valid value of a number, or of each number in a list.
        item: The type of a list's items.
        changes_result: Whether the value can change the result. If not, it may differ when a run is resumed.
        is_location: Whether the value may name a file or folder. Its content then identifies the run, not its path.
        under_root: Whether that file is also looked for under `--root`.
        only_if: The name of another key in the same node, followed by its values at which this key has an effect.
        depends_on_data: Whether the key also takes `auto`, which the run resolves once it has read its images.
        scope: The commands that read the key.
        role: How a report treats runs that differ in the key.
        is_stored: Whether a later command in the same run folder inherits the value.
        refit_may_change: Whether a fit with another value may replace the fit that is stored in its output folder.
        for_folders: Whether only SSDGFolder, the reader of the user's own images, honours the key.
    """

    default: Any
    help: str
    choices: tuple[Any, ...] = ()
    minimum: float = -math.inf
    maximum: float = math.inf
    item: type = str
    changes_result: bool = True
    is_location: bool = False
    under_root: bool = False
    only_if: tuple[Any, ...] = ()
    depends_on_data: bool = False
    scope: Scope = Scope.TRAIN
    role: Role = Role.METHOD
    is_stored: bool = True
    refit_may_change: bool = False
    for_folders: bool = False

    def parse(self, key: str, value: Any) -> Any:
        """Convert a value from YAML, the command line or Python to this option's type. A list becomes a tuple.

        Args:
            key: The option's full name, for the error message.
            value: The value as it was given.

        Raises:
            SemAlignError: If the value has the wrong type, is out of range, or is not one of the choices.
        """
        if self.depends_on_data and value == AUTO:
            return AUTO
        if self.choices:
            return self._parse_choice(key, value)
        kind = type(self.default)
        try:
            if kind is tuple:
                return tuple(self._convert(self.item, item) for item in _parse_list(value))
            return self._convert(kind, value)
        except (ValueError, TypeError, KeyError, OverflowError, RecursionError, yaml.YAMLError):
            raise SemAlignError(f"{key} must be {self._describe_valid_values()}, not {value!r}.") from None

    def _parse_choice(self, key: str, value: Any) -> Any:
        for choice in self.choices:
            if str(choice).lower() == str(value).lower() or choice == parse_scalar(value):
                return choice
        if len(self.choices) == 1:
            raise SemAlignError(f"{key} cannot be {value!r}: only {self.choices[0]!r} is supported. {self.help}")
        raise SemAlignError(f"{key} cannot be {value!r}. Choose from: {', '.join(map(repr, self.choices))}.")

    def _convert(self, kind: type, value: Any) -> Any:
        if kind is bool:
            return _BOOLEANS[str(value).lower()]
        if kind is str:
            if not isinstance(value, str | int | os.PathLike) or isinstance(value, bool):
                raise TypeError
            return str(value)
        number = float(str(value))
        if not (math.isfinite(number) and self.minimum <= number <= self.maximum and kind(number) == number):
            raise ValueError
        return kind(number)

    def _describe_valid_values(self) -> str:
        kind = type(self.default)
        name = _LIST_TYPE_NAMES.get(self.item, "a list") if kind is tuple else _TYPE_NAMES[kind]
        if self.minimum > -math.inf and self.maximum < math.inf:
            return f"{name} from {self.minimum:.10g} to {self.maximum:.10g}"
        if self.minimum > -math.inf:
            return f"{name} of at least {self.minimum:.10g}"
        if self.maximum < math.inf:
            return f"{name} of at most {self.maximum:.10g}"
        return name


def fixed(value: Any, help: str) -> Option:
    """Declare a key that accepts only `value`. `help` is the sentence that ends the refusal of any other value."""
    return Option(value, help, choices=(value,))


def unused(default: Any, help: str = "Accepted for compatibility, and has no effect.") -> Option:
    """Declare a key that accepts any value of its default's type, and has no effect."""
    return Option(default, help, changes_result=False)


def under(prefix: str, options: Mapping[str, Option]) -> dict[str, Option]:
    """Return the options with their keys moved under a node: with the prefix "C_OPTIM", LR becomes C_OPTIM.LR."""
    return {f"{prefix}.{key}": option for key, option in options.items()}


def without(options: Mapping[str, Option], *keys: str) -> dict[str, Option]:
    """Return the options except for these keys, as in `without(Method.options, "CONF_THRE")`."""
    return {key: option for key, option in options.items() if key not in keys}


def with_fields(options: Mapping[str, Option], **fields: Any) -> dict[str, Option]:
    """Return the options with these fields set on each, as in `with_fields(options, scope=Scope.FIT)`."""
    return {key: replace(option, **fields) for key, option in options.items()}


def in_scope(options: Mapping[str, Option], scope: Scope) -> dict[str, Option]:
    """Return the options whose scope includes `scope`."""
    return {key: option for key, option in options.items() if scope in option.scope}


def is_in_effect(key: str, option: Option, settings: Mapping[str, Any]) -> bool:
    """Return False if another key switches this one off, as `OPTIM.NAME sgd` switches off `OPTIM.ADAM_BETA1`."""
    if not option.only_if:
        return True
    switch, *values = option.only_if
    node = key.rpartition(".")[0]
    return settings.get(f"{node}.{switch}", values[0]) in values


def parse_scalar(value: Any) -> Any:
    """Convert text, or each text in a list, to the number or boolean that YAML reads it as. Leave all else as it is."""
    if isinstance(value, list):
        return [parse_scalar(item) for item in value]
    with suppress(yaml.YAMLError, ValueError, RecursionError):
        if isinstance(value, str) and isinstance(parsed := yaml.safe_load(value), int | float):
            return parsed
    return value


def _parse_list(value: Any) -> list[Any]:
    """Read a list that is typed in Python or YAML syntax. Its items stay text, so that `010` does not become 8."""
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
