"""The Dassl plugin's trainers. Importing this registers those whose names are still free."""

from dassl.engine import TRAINER_REGISTRY
from yacs.config import CfgNode

from semalign.engine.configure import translator_for
from semalign.engine.dassl_config import LEFT_OPEN
from semalign.methods import all_methods

from .host import MethodHost


def register_trainers() -> None:
    """Runs on import; call it again for a method that was defined after that."""
    for method in all_methods().values():
        name = method.dassl_name()
        trainer = globals().setdefault(
            name, type(name, (MethodHost,), {"method_name": method.__name__, "__module__": __name__})
        )
        if name not in TRAINER_REGISTRY.registered_names():
            TRAINER_REGISTRY.register(trainer)


def extend_cfg(cfg: CfgNode) -> None:
    """Add our keys to Dassl's config. Keys that are there already keep their values."""
    register_trainers()
    for method in all_methods().values():
        for key, option in translator_for(method).accepted_options.items():
            *parents, leaf = key.split(".")
            node = cfg
            for parent in parents:
                node = node.setdefault(parent, CfgNode())
            # yacs holds a key to its default's type, unless that is None; a switch takes text or a boolean.
            is_open = key.endswith(LEFT_OPEN) or {True, "auto"} <= set(option.choices)
            node.setdefault(leaf, None if is_open else option.default)


register_trainers()
