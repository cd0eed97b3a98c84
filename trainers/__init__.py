"""SemAlign's methods as Dassl trainers.

Importing this package registers each method in Dassl's TRAINER_REGISTRY, unless its name is taken. A Dassl program
must also call `extend_cfg`; docs/dassl.md shows how.
"""

from typing import Any

from dassl.config import get_cfg_default
from dassl.engine import TRAINER_REGISTRY
from yacs.config import CfgNode

from semalign.config.config import flatten
from semalign.config.option import Option
from semalign.methods import all_methods
from semalign.setup.dassl_config import RecordingNode, mark_as_defaults, start_recording
from semalign.setup.resolve import translator_for
from semalign.trainers.trainer import MethodTrainer


def register_trainers() -> None:
    """Register a Dassl trainer for each method whose name is still free.

    This runs on import. Call it again for a method that was defined after that.
    """
    for method in all_methods().values():
        name = method.dassl_name()
        trainer = globals().setdefault(
            name, type(name, (MethodTrainer,), {"method_name": method.__name__, "__module__": __name__})
        )
        if name not in TRAINER_REGISTRY.registered_names():
            TRAINER_REGISTRY.register(trainer)


def extend_cfg(cfg: CfgNode) -> None:
    """Add SemAlign's keys to a Dassl config, in place, and start recording which keys are assigned.

    No existing value is changed. A key that is assigned after this call counts as the user's choice, whatever its
    value. So does one that already differs from Dassl's default.

    Args:
        cfg: The program's config, not yet frozen. Add the program's own keys first, and merge its files afterwards.
    """
    register_trainers()
    present = flatten(cfg)
    if isinstance(cfg, RecordingNode):  # On a second call, an assignment since the first must remain a choice.
        untouched = []
    else:
        dassl_defaults = flatten(get_cfg_default())
        untouched = [key for key, value in present.items() if value == dassl_defaults.get(key)]
    options: dict[str, Option] = {}
    for method in all_methods().values():
        options |= translator_for(method).accepted_options
    added = [key for key in options if key not in present]
    for key in added:
        *parents, leaf = key.split(".")
        node = cfg
        for parent in parents:
            node = node.setdefault(parent, CfgNode())
        node[leaf] = _initial_value(options[key])
    start_recording(cfg)
    mark_as_defaults(cfg, untouched + added)


def _initial_value(option: Option) -> Any:
    """Return the option's default, or None if it takes values of several types.

    yacs holds a key to the type of its initial value, unless that is None.
    """
    may_be_written_as_int = isinstance(option.default, float) and option.default.is_integer()
    has_mixed_choices = len(set(map(type, option.choices))) > 1
    return None if option.depends_on_data or may_be_written_as_int or has_mixed_choices else option.default


register_trainers()
