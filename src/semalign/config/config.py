"""A command's config: the value of every key, and where each value came from."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import cached_property
from typing import Any

from yacs.config import CfgNode

from semalign.config.option import AUTO, Option, is_in_effect
from semalign.utils.files import FORMATS

Settings = dict[str, Any]


def flatten(tree: Mapping[Any, Any], prefix: str = "") -> Settings:
    flat: Settings = {}
    for key, value in tree.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
    return flat


def nest(flat: Mapping[str, Any]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for key, value in flat.items():
        *parents, leaf = key.split(".")
        node = tree
        for parent in parents:
            node = node.setdefault(parent, {})
        node[leaf] = value
    return tree


def to_cfg_node(flat: Mapping[str, Any]) -> CfgNode:
    cfg = CfgNode(nest(flat))
    cfg.freeze()
    return cfg


class Origin(Enum):
    DEFAULT = auto()  # Nobody chose the value: it is the paper's, or it follows from the backbone or from the images.
    STORED = auto()  # The value is that of the run in the output folder.
    GIVEN = auto()  # This command chose the value, in a file, a flag or a pair.


@dataclass(frozen=True)
class Config:
    """Read a value as `cfg["OPTIM.LR"]`, or as in Dassl, `cfg.OPTIM.LR`.

    A config is resolved in two steps. Before the images are read, the keys that follow from them are `auto`.
    `with_choices` then fills those in. To learn whether the user chose a value, ask `is_given`, never the value.
    """

    values: Settings
    options: Mapping[str, Option] = field(compare=False)  # the keys that this command reads, and that its run stores
    origins: Mapping[str, Origin] = field(default_factory=dict, compare=False)  # a key that is absent is a default
    method_name: str = ""
    code_digest: str = ""  # of a user's method, and empty for ours
    imports_digest: str = ""  # of the user's modules that it imports
    first_format: int = FORMATS["run folder"]  # the format in which the run was begun

    def __getitem__(self, key: str) -> Any:
        return self.values[key]

    def __getattr__(self, section: str) -> Any:
        if not section.isupper():
            raise AttributeError(section)
        return getattr(self.node, section)

    @cached_property
    def node(self) -> CfgNode:
        """The values as a frozen yacs node, which is what a method and Dassl's classes take."""
        return to_cfg_node(self.values)

    def origin(self, key: str) -> Origin:
        return self.origins.get(key, Origin.DEFAULT)

    def is_given(self, key: str) -> bool:
        return self.origin(key) is Origin.GIVEN

    def changes_result(self, key: str) -> bool:
        """Whether another value of this key, with the others as they are, would make another run."""
        return self.options[key].changes_result and is_in_effect(key, self.options[key], self.values)

    def with_choices(self, choices: Mapping[str, Any]) -> "Config":
        """The config with these values in the place of `auto`. Nobody chose them, so they count as defaults."""
        decided = {key: choice for key, choice in choices.items() if self.values[key] == AUTO}
        origins = {key: origin for key, origin in self.origins.items() if key not in decided}
        return replace(self, values=self.values | decided, origins=origins)

    def with_values(self, values: Mapping[str, Any]) -> "Config":
        """The config with other values, whose origins stay as they are."""
        return replace(self, values=self.values | dict(values))
