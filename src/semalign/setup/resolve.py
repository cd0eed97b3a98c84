"""Resolving a command's config: from the defaults, the stored run's settings and the user's.

How a run's settings depart from its protocol's.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from semalign.config.config import Config, Origin, Settings
from semalign.config.dassl_keys import (
    BASELINE_KEYS,
    DASSL_BENCHMARK_NAMES,
    BaselineKeys,
    KeyTranslator,
    all_trainer_options,
)
from semalign.config.keys import FIT_OPTIONS, SHARED_OPTIONS
from semalign.config.merging import last_given, merge_layers, validate_list_settings
from semalign.config.option import AUTO, Option, Role, under
from semalign.errors import SemAlignError, join_names
from semalign.methods import Method, all_methods, find_method
from semalign.methods.code_digest import code_digest, imports_digest
from semalign.methods.registry import is_shipped, reference_to, split_reference
from semalign.models.pretrained.input_stats import PAPER_WEIGHTS
from semalign.runs.run import Run
from semalign.setup.defaults import dependent_defaults
from semalign.utils.fingerprints import name_with_fingerprint
from semalign.utils.log import logger

Layer = Mapping[str, Any]  # flat settings, as a file, the flags or the pairs give them

_LABELS = "DATASET.MORE_LABELS"


def options_of(method: type[Method]) -> dict[str, Option]:
    """Every key that a run of this method has."""
    return SHARED_OPTIONS | under(method.node(), method.options)


def translator_for(method: type[Method], more_options: Mapping[str, Option] | None = None) -> KeyTranslator:
    """A user's class reads the files of the baseline that it builds on."""
    baselines = [base.__name__ for base in method.__mro__ if is_shipped(base) and base.__name__ in BASELINE_KEYS]
    dialect = BASELINE_KEYS[baselines[0]] if baselines else BaselineKeys()
    return KeyTranslator(options_of(method) | dict(more_options or {}), method.node(), dialect)


def parse_layers(layers: Sequence[Layer], translator: KeyTranslator) -> Settings:
    """The values that the layers give, later over earlier, in our keys and in their types."""
    others = FIT_OPTIONS | all_trainer_options(map(translator_for, all_methods().values()))
    settings = merge_layers([translator.translate(layer) for layer in layers], translator.options, others)
    if settings.get("MODEL.INIT_WEIGHTS") and (earlier := Run(settings["MODEL.INIT_WEIGHTS"])).path.is_dir():
        settings["MODEL.INIT_WEIGHTS"] = str(earlier.checkpoint())  # the rest of that folder may change
    if (names := settings.pop(_LABELS, None)) is not None:
        tables = tuple(table for name in names for table in _tables_of(name))
        settings |= {_LABELS: tables} if tables or not names else {}  # only an empty list drops a run's labels
    if "MODEL.BACKBONE.NAME" in settings:
        settings["MODEL.BACKBONE.NAME"] = settings["MODEL.BACKBONE.NAME"].removeprefix("timm/")
    return settings


def _tables_of(name: str) -> tuple[str, ...]:
    """A run folder stands for the labels that the run keeps, if it has any."""
    return Run(name).settings[_LABELS] if Path(name).expanduser().is_dir() else (name,)


def resolve(translator: KeyTranslator, layers: Sequence[Layer], stored: Layer, defaults: Layer) -> Config:
    """Give each of the translator's options its value and its origin. `defaults` lie over those of the options."""
    options = translator.options
    kept, given = parse_layers([stored], translator), parse_layers(layers, translator)
    given = over_stored(given, kept)
    explicit = kept | given
    values = {key: option.default for key, option in options.items()} | parse_layers([defaults], translator) | explicit
    origins = dict.fromkeys(kept, Origin.STORED) | dict.fromkeys(given, Origin.GIVEN)
    return Config(values | dependent_defaults(values, explicit, options), options, origins)


def over_stored(given: Settings, stored: Layer) -> Settings:
    """The given values as they are meant beside a stored run's: labels add to its own, and a dataset has two names."""
    given = dict(given)
    # A run that was begun on one of Dassl's readers stays on it.
    if (name := given.get("DATASET.NAME")) in DASSL_BENCHMARK_NAMES and name != stored.get("DATASET.NAME"):
        given["DATASET.NAME"] = DASSL_BENCHMARK_NAMES[name]
    if tables := given.get(_LABELS):
        given[_LABELS] = (*(table for table in stored.get(_LABELS, ()) if table not in tables), *tables)
    return given


def build_config(
    *layers: Layer,
    more_options: Mapping[str, Option] | None = None,
    stored: Layer | None = None,
    defaults: Layer | None = None,
) -> Config:
    """The config of a training run. Of the trainers' nodes, it has only the chosen trainer's."""
    trainer = last_given([stored or {}, *layers], "TRAINER.NAME")
    method = find_method(trainer)
    cfg = resolve(translator_for(method, more_options), layers, stored or {}, defaults or {})
    following = [key for key, value in cfg.values.items() if key.endswith("_OPTIM.MAX_EPOCH") and value == 0]
    cfg = cfg.with_values(dict.fromkeys(following, cfg["OPTIM.MAX_EPOCH"]) | {"TRAINER.NAME": reference_to(trainer)})
    validate_list_settings(cfg.values, cfg.values.get(f"{method.node()}.STRONG_TRANSFORMS"))
    code, imports = code_digest(trainer), imports_digest(trainer)
    return replace(cfg, method_name=method.__name__, code_digest=code, imports_digest=imports)


def run_config(
    *layers: Layer, more_options: Mapping[str, Option] | None = None, defaults: Layer | None = None
) -> Config:
    """As `build_config`. In a run's folder, the keys that the command does not give take their stored values."""
    run = Run.first_of(last_given(layers, "OUTPUT_DIR"), last_given(layers, "RESUME"), given=layers)
    if run is None:
        return build_config(*layers, more_options=more_options, defaults=defaults)
    if run.is_fit:
        raise SemAlignError(f"{run.path} holds a model of `semalign fit`. Choose another --output-dir.")
    trainer = run.settings["TRAINER.NAME"]
    is_named = any("TRAINER.NAME" in layer for layer in layers)
    if not is_named and split_reference(trainer)[0]:  # a folder never decides what code is run
        raise SemAlignError(f"{run.path} was trained by your own code. Add --trainer {trainer}.")
    options = translator_for(find_method(last_given([run.settings, *layers], "TRAINER.NAME")), more_options).options
    stored = run.settings_for(options)
    # The run has decided these keys already, so `auto` stands for what it decided.
    decided = {key for key in stored if options[key].depends_on_data or key == "DATASET.PROTOCOL"}
    given = [{key: value for key, value in each.items() if not (key in decided and value == AUTO)} for each in layers]
    cfg = build_config(*given, more_options=more_options, stored=stored, defaults=defaults)
    log_stored_choices(cfg, run)
    return replace(cfg, first_format=run.record.first_format)


def log_stored_choices(cfg: Config, run: Run) -> None:
    """Name what an earlier command chose and this one has left out, since that choice still holds."""
    keys = [key for key in run.record.chosen if cfg.origin(key) is Origin.STORED and key != _LABELS]
    if kept := [f"{key} {list(cfg[key]) if isinstance(cfg[key], tuple) else cfg[key]}" for key in keys]:
        logger.info(f"These settings are kept from the run in {run.path}: {join_names(kept, len(kept))}.")


def find_overrides(cfg: Config, expected: Mapping[str, Any] | None = None) -> Settings:
    """The settings that differ from the protocol's. `expected` has those that follow from the data."""
    protocol = {key: cfg[key] for key in ("TRAINER.NAME", "DATASET.NAME", "DATASET.PROTOCOL", "OPTIM.MAX_EPOCH")}
    usual = build_config(stored=protocol).values | dict(expected or {})
    usual |= {"DATASET.PROTOCOL": "paper", "OPTIM.MAX_EPOCH": cfg.options["OPTIM.MAX_EPOCH"].default}
    return differing_settings(cfg, usual)


def differing_settings(cfg: Config, usual: Settings) -> Settings:
    """The settings that bear on a result and are not the usual ones, less those that a table states anyway."""
    settings = dict(cfg.values)
    if PAPER_WEIGHTS.get(settings["MODEL.BACKBONE.NAME"]) == settings["MODEL.BACKBONE.WEIGHTS"]:
        settings["MODEL.BACKBONE.WEIGHTS"] = ""

    def comparable(key: str, value: Any) -> Any:
        return set(value) if key.endswith((".TRANSFORMS", ".STRONG_TRANSFORMS")) else value

    return {
        key: name_with_fingerprint(settings[key]) if option.is_location else settings[key]
        for key, option in cfg.options.items()
        if cfg.changes_result(key)
        and option.role is not Role.STATED
        and not option.under_root
        and comparable(key, settings[key]) != comparable(key, usual.get(key, option.default))
    }
