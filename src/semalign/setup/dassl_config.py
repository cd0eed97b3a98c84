"""The config of someone's Dassl program. Every key has a value there, so we record which ones its user assigns."""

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

_UNSET = {"SEED": -1, "MODEL.BACKBONE.NAME": ""}  # how Dassl says that a key has no value


class RecordingNode(CfgNode):
    """A yacs node that knows which of its keys still stand at a default. Any assignment makes a key a choice."""

    def __setitem__(self, key: str, value: Any) -> None:
        if key in self:  # else the key is being declared, or the node is being copied
            _at_default(self).discard(key)
        if isinstance(value, CfgNode):
            start_recording(value)  # yacs merges only nodes of one type
        super().__setitem__(key, value)

    def merge_from_file(self, cfg_filename: str) -> None:
        super().merge_from_file(cfg_filename)
        mark_as_defaults(self, restated_defaults(cfg_filename))


def start_recording(cfg: CfgNode) -> None:
    object.__setattr__(cfg, "__class__", RecordingNode)  # in place, since the program goes on using this object
    for value in cfg.values():
        if isinstance(value, CfgNode):
            start_recording(value)


def mark_as_defaults(cfg: CfgNode, keys: Iterable[str]) -> None:
    for key in keys:
        node, leaf = _place_of(key, cfg)
        _at_default(node).add(leaf)


def given_and_defaults(cfg: CfgNode, options: Mapping[str, Option]) -> tuple[Settings, Settings]:
    """Of the keys in `options`, the values that the program's user has chosen, and those that it starts from."""
    given, defaults = Settings(), Settings()
    for key, value in flatten(cfg).items():
        if key in options and value not in (None, _UNSET.get(key)):
            node, leaf = _place_of(key, cfg)
            (defaults if leaf in _at_default(node) else given)[key] = value
    return given, defaults


def data_config(cfg: CfgNode) -> Config:
    """Our config, of the program's data settings alone. Its trainer need not be ours, nor its other settings."""
    given, defaults = given_and_defaults(cfg, in_scope(SHARED_OPTIONS, Scope.DATA))
    return build_config(given, defaults=defaults)


def with_dassl_keys(settings: Settings) -> CfgNode:
    """Our settings as a yacs node, with the keys that Dassl's own classes read and we do not."""
    return to_cfg_node({key: option.default for key, option in DASSL_ONLY_KEYS.items()} | settings)


def _place_of(key: str, cfg: CfgNode) -> tuple[CfgNode, str]:
    *parents, leaf = key.split(".")
    return reduce(dict.__getitem__, parents, cfg), leaf


def _at_default(node: CfgNode) -> set[str]:
    return vars(node).setdefault("keys_at_default", set())
