"""Reading the yacs config of a user's Dassl program.

Every key has a value in such a config, so a value alone cannot tell a user's choice from a default. `RecordingNode`
therefore records which keys are assigned.
"""

from collections.abc import Iterable, Mapping
from functools import reduce
from typing import Any

from yacs.config import CfgNode

from semalign.config.config import Config, Settings, flatten, to_cfg_node
from semalign.config.dassl_keys import DASSL_ONLY_KEYS
from semalign.config.files import restated_defaults
from semalign.config.keys import SHARED_OPTIONS
from semalign.config.option import Option, Scope, in_scope
from semalign.setup.resolve import build_config

_UNSET = {"SEED": -1, "MODEL.BACKBONE.NAME": ""}  # the values by which Dassl says that a key is not set


class RecordingNode(CfgNode):
    """A yacs node that knows which of its keys are still at a default. Any assignment makes a key the user's choice."""

    def __setitem__(self, key: str, value: Any) -> None:
        if key in self:  # Otherwise the key is being declared, or the node is being copied.
            _keys_at_default(self).discard(key)
        if isinstance(value, CfgNode):
            start_recording(value)  # yacs merges only nodes of the same type
        super().__setitem__(key, value)

    def merge_from_file(self, cfg_filename: str) -> None:
        """Merge a YAML file as yacs does. Keys that a shipped file only restates remain defaults."""
        super().merge_from_file(cfg_filename)
        mark_as_defaults(self, restated_defaults(cfg_filename))


def start_recording(cfg: CfgNode) -> None:
    """Turn a yacs node and all its children into `RecordingNode`s, in place, since the program keeps using them."""
    object.__setattr__(cfg, "__class__", RecordingNode)
    for value in cfg.values():
        if isinstance(value, CfgNode):
            start_recording(value)


def mark_as_defaults(cfg: CfgNode, keys: Iterable[str]) -> None:
    """Record that these dotted keys are at a default, until they are next assigned."""
    for key in keys:
        node, leaf = _node_and_leaf(key, cfg)
        _keys_at_default(node).add(leaf)


def given_and_defaults(cfg: CfgNode, options: Mapping[str, Option]) -> tuple[Settings, Settings]:
    """Split a Dassl program's values for the keys in `options` into the user's choices and the program's defaults."""
    given: Settings = {}
    defaults: Settings = {}
    for key, value in flatten(cfg).items():
        if key not in options or value in (None, _UNSET.get(key)):
            continue
        node, leaf = _node_and_leaf(key, cfg)
        if leaf in _keys_at_default(node):
            defaults[key] = value
        else:
            given[key] = value
    return given, defaults


def data_config(cfg: CfgNode) -> Config:
    """Return a SemAlign config with only the program's data settings, for a trainer that need not be SemAlign's."""
    given, defaults = given_and_defaults(cfg, in_scope(SHARED_OPTIONS, Scope.DATA))
    return build_config(given, defaults=defaults)


def with_dassl_keys(settings: Settings) -> CfgNode:
    """Return the settings as a yacs node, with defaults for the keys that only Dassl's own classes read."""
    return to_cfg_node({key: option.default for key, option in DASSL_ONLY_KEYS.items()} | settings)


def _node_and_leaf(key: str, cfg: CfgNode) -> tuple[CfgNode, str]:
    """Return the node that holds a dotted key, and the key's name in that node."""
    *parents, leaf = key.split(".")
    return reduce(dict.__getitem__, parents, cfg), leaf


def _keys_at_default(node: CfgNode) -> set[str]:
    return vars(node).setdefault("keys_at_default", set())
