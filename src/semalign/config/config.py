"""`Config`, which holds the value of every key and where each value came from.

Settings are kept flat, under dotted keys such as "OPTIM.LR". `flatten` and `nest` convert from and to the nested form
of YAML files and yacs nodes.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import cached_property
from typing import Any

from yacs.config import CfgNode

from semalign.config.option import AUTO, Option, is_in_effect
from semalign.utils.files import FORMATS

Settings = dict[str, Any]  # values by dotted key


class Origin(Enum):
    """Where the value of a config key came from."""

    DEFAULT = auto()  # Nobody chose the value: it is the paper's, or it follows from the backbone or from the images.
    STORED = auto()  # The value comes from the run that is already in the output folder.
    GIVEN = auto()  # This command chose the value, in a config file, a flag or a KEY VALUE pair.


@dataclass(frozen=True)
class Config:
    """The resolved settings of one command. Read a value as `cfg["OPTIM.LR"]` or, as in Dassl, `cfg.OPTIM.LR`.

    A config is resolved in two steps. Before the images are read, the keys that depend on them are `auto`.
    `resolve_auto` then fills those in. To learn whether the user chose a value, call `is_given`: a user may well give
    a value that equals the default.

    Attributes:
        values: The value of every key.
        options: The declaration of each key that this command reads and its run stores.
        origins: Where each value came from. A key that is absent has its default.
        method_name: The name of the method's class.
        code_digest: A digest of the method's code if it is the user's, and empty if it is built in.
        imports_digest: A digest of the user's modules that the method imports.
        first_format: The version of the run folder format in which the run was started.
    """

    values: Settings
    options: Mapping[str, Option] = field(compare=False)
    origins: Mapping[str, Origin] = field(default_factory=dict, compare=False)
    method_name: str = ""
    code_digest: str = ""
    imports_digest: str = ""
    first_format: int = FORMATS["run folder"]

    def __getitem__(self, key: str) -> Any:
        return self.values[key]

    def __getattr__(self, section: str) -> Any:
        if not section.isupper():
            raise AttributeError(section)
        return getattr(self.node, section)

    @cached_property
    def node(self) -> CfgNode:
        """The values as a frozen yacs node, which is the form that methods and Dassl's classes take."""
        return to_cfg_node(self.values)

    def origin(self, key: str) -> Origin:
        """Return where the key's value came from."""
        return self.origins.get(key, Origin.DEFAULT)

    def is_given(self, key: str) -> bool:
        """Return whether this command set the key, even if to its default value."""
        return self.origin(key) is Origin.GIVEN

    def changes_result(self, key: str) -> bool:
        """Return whether changing this key alone could change the run's result."""
        return self.options[key].changes_result and is_in_effect(key, self.options[key], self.values)

    def resolve_auto(self, choices: Mapping[str, Any]) -> "Config":
        """Return a copy in which the keys that are `auto` take their values from `choices`.

        Other keys keep their values. The user did not choose the new values, so they count as defaults.
        """
        resolved = {key: choice for key, choice in choices.items() if self.values[key] == AUTO}
        origins = {key: origin for key, origin in self.origins.items() if key not in resolved}
        return replace(self, values=self.values | resolved, origins=origins)

    def with_values(self, values: Mapping[str, Any]) -> "Config":
        """Return a copy with these values replaced. Their origins do not change."""
        return replace(self, values=self.values | dict(values))


def flatten(tree: Mapping[Any, Any], prefix: str = "") -> Settings:
    """Convert nested settings to flat ones: `{"OPTIM": {"LR": 0.1}}` becomes `{"OPTIM.LR": 0.1}`."""
    flat: Settings = {}
    for key, value in tree.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
    return flat


def nest(flat: Mapping[str, Any]) -> dict[str, Any]:
    """Convert flat settings to nested ones: `{"OPTIM.LR": 0.1}` becomes `{"OPTIM": {"LR": 0.1}}`."""
    tree: dict[str, Any] = {}
    for key, value in flat.items():
        *parents, leaf = key.split(".")
        node = tree
        for parent in parents:
            node = node.setdefault(parent, {})
        node[leaf] = value
    return tree


def to_cfg_node(flat: Mapping[str, Any]) -> CfgNode:
    """Convert flat settings to a frozen yacs node."""
    cfg = CfgNode(nest(flat))
    cfg.freeze()
    return cfg
