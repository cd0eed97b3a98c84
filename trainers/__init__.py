"""The Dassl plugin's trainers. Importing this registers those whose names are still free."""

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
    """Runs on import; call it again for a method that was defined after that."""
    for method in all_methods().values():
        name = method.dassl_name()
        trainer = globals().setdefault(
            name, type(name, (MethodTrainer,), {"method_name": method.__name__, "__module__": __name__})
        )
        if name not in TRAINER_REGISTRY.registered_names():
            TRAINER_REGISTRY.register(trainer)


def extend_cfg(cfg: CfgNode) -> None:
    """Add our keys to Dassl's config, and record from now on which keys are assigned. No value is changed."""
    register_trainers()
    dassls, present = flatten(get_cfg_default()), flatten(cfg)
    # On a second call, an assignment since the first stays a choice.
    untouched = [] if isinstance(cfg, RecordingNode) else [key for key in present if present[key] == dassls.get(key)]
    options = {key: o for each in all_methods().values() for key, o in translator_for(each).accepted_options.items()}
    added = [key for key in options if key not in present]
    for key in added:
        *parents, leaf = key.split(".")
        node = cfg
        for parent in parents:
            node = node.setdefault(parent, CfgNode())
        node[leaf] = _start_value(options[key])
    start_recording(cfg)
    mark_as_defaults(cfg, untouched + added)


def _start_value(option: Option) -> Any:
    """yacs holds a key to the type of its first value, unless that is None. So None starts a key that takes several."""
    is_typed_as_int = isinstance(option.default, float) and option.default.is_integer()
    takes_several = option.depends_on_data or is_typed_as_int or len(set(map(type, option.choices))) > 1
    return None if takes_several else option.default


register_trainers()
