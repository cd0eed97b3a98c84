"""A run's config: the paper's settings, the defaults that depend on others, any stored run's, then the user's."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from yacs.config import CfgNode

from semalign.config.keys import FIT, FIT_OPTIONS, SHARED_OPTIONS
from semalign.config.layers import check_lists, last_given, merge
from semalign.config.option import AUTO, Option, under
from semalign.config.translation import DIALECTS, Dialect, Translator, trainers_options
from semalign.config.tree import Settings, flatten, frozen
from semalign.engine.defaults import dependent_defaults
from semalign.errors import SemAlignError
from semalign.methods import Method, all_methods, find_method
from semalign.methods.lookup import code_digest, is_shipped, reference_to, shipped_methods, split_reference
from semalign.runs.earlier_run import EarlierRun
from semalign.runs.folder import RunFolder
from semalign.runs.identity import Setup

_OF_ONE_COMMAND = ("OUTPUT_DIR", "RESUME", "TEST.NO_TEST")


def options_of(method: type[Method]) -> dict[str, Option]:
    """Every key that a run of this method has."""
    return SHARED_OPTIONS | under(method.node(), method.options)


def translator_for(method: type[Method], more_options: Mapping[str, Option] | None = None) -> Translator:
    """A user's class reads the files of the baseline that it builds on, or the nodes that it names itself."""
    baselines = [base.__name__ for base in method.__mro__ if is_shipped(base) and base.__name__ in DIALECTS]
    dialect = DIALECTS[baselines[0]] if baselines else Dialect()
    dialect = replace(dialect, nodes=getattr(method, "node_aliases", dialect.nodes))
    return Translator(options_of(method) | dict(more_options or {}), method.node(), dialect)


def settings_from(layers: Sequence[Mapping[str, Any]], translator: Translator) -> Settings:
    """A value for each of the translator's options: the last that a layer gives, or else its default."""
    options, others = translator.options, FIT_OPTIONS | trainers_options(map(translator_for, all_methods().values()))
    given = merge([translator.translate(layer) for layer in layers], options, others)
    if given.get("MODEL.INIT_WEIGHTS") and (earlier := RunFolder(given["MODEL.INIT_WEIGHTS"])).path.is_dir():
        given["MODEL.INIT_WEIGHTS"] = str(earlier.checkpoint())  # the rest of that folder may change
    if "MODEL.BACKBONE.NAME" in given:
        given["MODEL.BACKBONE.NAME"] = given["MODEL.BACKBONE.NAME"].removeprefix("timm/")
    settings = {key: option.default for key, option in options.items()} | given
    return settings | dependent_defaults(settings, given, options)


def build_config(*layers: Mapping[str, Any], more_options: Mapping[str, Option] | None = None) -> CfgNode:
    """From flat settings, later over earlier. Of the trainers' nodes only the chosen one is kept."""
    trainer = last_given(layers, "TRAINER.NAME")
    method = find_method(trainer)
    settings = settings_from(layers, translator_for(method, more_options))
    settings["TRAINER.NAME"] = reference_to(trainer)
    for key, value in settings.items():
        if key.endswith("_OPTIM.MAX_EPOCH") and value == 0:
            settings[key] = settings["OPTIM.MAX_EPOCH"]
    check_lists(settings, settings.get(f"{method.node()}.STRONG_TRANSFORMS"))
    return frozen(settings)


def run_config(*layers: Mapping[str, Any], more_options: Mapping[str, Option] | None = None) -> CfgNode:
    """A command's config. In a run's folder, the keys that it does not give take their stored values."""
    run = EarlierRun.behind(last_given(layers, "OUTPUT_DIR"), last_given(layers, "RESUME"))
    if run is None or not run.folder.config.exists():
        return build_config(*layers, more_options=more_options)
    stored = run.settings_under(*layers)
    if stored["TRAINER.NAME"] == FIT:
        raise SemAlignError(f"{run.folder.path} holds a model of `semalign fit`. Choose another --output-dir.")
    is_named = any("TRAINER.NAME" in layer for layer in layers)
    if not is_named and split_reference(stored["TRAINER.NAME"])[0]:  # a folder never decides what code is run
        raise SemAlignError(f"{run.folder.path} was trained by your own code. Add --trainer {stored['TRAINER.NAME']}.")
    options = translator_for(find_method(last_given([stored, *layers], "TRAINER.NAME")), more_options).options
    if not run.names_its_sources:
        stored.pop("DATASET.SOURCE_DOMAINS", None)  # a new domain must show
    stored = {key: value for key, value in stored.items() if key in options and key not in _OF_ONE_COMMAND}
    decided = {key for key in stored if options[key].follows_data or key == "DATASET.PROTOCOL"}
    given = [{key: value for key, value in each.items() if not (key in decided and value == AUTO)} for each in layers]
    return build_config(stored, *given, more_options=more_options)


def setup_of(cfg: CfgNode) -> Setup:
    """With the method's code as it is now."""
    method = find_method(cfg.TRAINER.NAME)
    return Setup(
        settings=flatten(cfg),
        options=options_of(method),
        method_name=method.__name__,
        has_shipped_name=method.__name__ in shipped_methods(),
        code_digest=code_digest(cfg.TRAINER.NAME),
    )
