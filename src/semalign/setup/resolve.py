"""Resolving a command's config from the defaults, a stored run's settings and the user's, in that order.

The user's settings come in layers: one flat dict for each config file, for the flags and for the KEY VALUE pairs. A
later layer wins. `run_config` is the entry point for training. `find_overrides` then tells which of the resolved
settings differ from the paper's.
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
from semalign.methods.registry import canonical_trainer_name, is_shipped, split_reference
from semalign.models.pretrained.input_stats import PAPER_WEIGHTS
from semalign.runs.run import Run
from semalign.setup.defaults import dependent_defaults
from semalign.utils.fingerprints import name_with_fingerprint
from semalign.utils.log import logger

Layer = Mapping[str, Any]  # unparsed values by dotted key, as in {"OPTIM.LR": "0.01"}

_MORE_LABELS = "DATASET.MORE_LABELS"


def run_config(
    *layers: Layer, more_options: Mapping[str, Option] | None = None, defaults: Layer | None = None
) -> Config:
    """Resolve the config of a training command, taking into account any run in its OUTPUT_DIR or RESUME folder.

    If there is such a run, the keys that the command does not give keep their stored values. The arguments are those
    of `build_config`.

    Raises:
        SemAlignError: If a setting is invalid, if the folder holds a fit, or if its run was trained by the user's own
            method and the command does not name that.
    """
    run = Run.resumed_by(layers)
    if run is None:
        return build_config(*layers, more_options=more_options, defaults=defaults)
    if run.is_fit:
        raise SemAlignError(f"{run.path} holds a model of `semalign fit`. Choose another --output-dir.")
    trainer = run.settings["TRAINER.NAME"]
    names_trainer = any("TRAINER.NAME" in layer for layer in layers)
    if not names_trainer and split_reference(trainer)[0]:  # A run folder must never decide which code is executed.
        raise SemAlignError(f"{run.path} was trained by your own code. Add --trainer {trainer}.")
    method = find_method(last_given([run.settings, *layers], "TRAINER.NAME"))
    options = translator_for(method, more_options).options
    stored = run.settings_for(options)
    # The run has decided these keys already, so `auto` stands for what it decided.
    decided = {key for key in stored if options[key].depends_on_data or key == "DATASET.PROTOCOL"}
    if last_given(layers, "DATASET.TABLE"):  # A table takes the place of the layout.
        decided.discard("DATASET.LAYOUT")
    given = [{key: value for key, value in each.items() if not (key in decided and value == AUTO)} for each in layers]
    cfg = build_config(*given, more_options=more_options, stored=stored, defaults=defaults)
    log_stored_choices(cfg, run)
    return replace(cfg, first_format=run.record.first_format)


def build_config(
    *layers: Layer,
    more_options: Mapping[str, Option] | None = None,
    stored: Layer | None = None,
    defaults: Layer | None = None,
) -> Config:
    """Resolve the config of a training run, without looking at its output folder.

    Args:
        *layers: The user's settings. Later layers win.
        more_options: Further keys to accept, such as those of Dassl's own datasets.
        stored: A stored run's settings, for the keys that no layer gives.
        defaults: Values that replace the options' own defaults, as those of a Dassl program do.

    Returns:
        The config. Under TRAINER, it has only the chosen method's keys. Keys that depend on the data may be `auto`.

    Raises:
        SemAlignError: If a key is unknown or a value is invalid.
    """
    trainer = last_given([stored or {}, *layers], "TRAINER.NAME")
    method = find_method(trainer)
    cfg = resolve(translator_for(method, more_options), layers, stored or {}, defaults or {})
    # In a method's own optimiser node, a MAX_EPOCH of 0 means that of OPTIM.
    unset = [key for key, value in cfg.values.items() if key.endswith("_OPTIM.MAX_EPOCH") and value == 0]
    cfg = cfg.with_values(
        dict.fromkeys(unset, cfg["OPTIM.MAX_EPOCH"]) | {"TRAINER.NAME": canonical_trainer_name(trainer)}
    )
    validate_list_settings(cfg.values, cfg.values.get(f"{method.node()}.STRONG_TRANSFORMS"))
    return replace(
        cfg, method_name=method.__name__, code_digest=code_digest(trainer), imports_digest=imports_digest(trainer)
    )


def resolve(translator: KeyTranslator, layers: Sequence[Layer], stored: Layer, defaults: Layer) -> Config:
    """Give each of the translator's options a value, and record where that came from.

    From the weakest to the strongest, the sources are: the option's default, `defaults`, `dependent_defaults`, the
    `stored` run's settings, and the user's `layers`.
    """
    options = translator.options
    from_run = parse_layers([stored], translator)
    given = reconcile_with_stored(parse_layers(layers, translator), from_run)
    explicit = from_run | given
    values = {key: option.default for key, option in options.items()} | parse_layers([defaults], translator) | explicit
    origins = dict.fromkeys(from_run, Origin.STORED) | dict.fromkeys(given, Origin.GIVEN)
    return Config(values | dependent_defaults(values, explicit, options), options, origins)


def options_of(method: type[Method]) -> dict[str, Option]:
    """Return the declaration of every key that a run of this method has: the shared keys, and the method's own."""
    return SHARED_OPTIONS | under(method.node(), method.options)


def translator_for(method: type[Method], more_options: Mapping[str, Option] | None = None) -> KeyTranslator:
    """Return the translator from the keys of Dassl and of the baselines' config files to those of this method.

    A user's subclass of a baseline accepts that baseline's official config files too.
    """
    baselines = [base.__name__ for base in method.__mro__ if is_shipped(base) and base.__name__ in BASELINE_KEYS]
    baseline_keys = BASELINE_KEYS[baselines[0]] if baselines else BaselineKeys()
    return KeyTranslator(options_of(method) | dict(more_options or {}), method.node(), baseline_keys)


def parse_layers(layers: Sequence[Layer], translator: KeyTranslator) -> Settings:
    """Merge the layers into one dict, with SemAlign's keys and parsed values. It has only the keys that they give.

    A run folder in MODEL.INIT_WEIGHTS becomes its checkpoint, and one in DATASET.MORE_LABELS its stored labels.
    """
    other_trainers = FIT_OPTIONS | all_trainer_options(map(translator_for, all_methods().values()))
    settings = merge_layers([translator.translate(layer) for layer in layers], translator.options, other_trainers)
    if settings.get("MODEL.INIT_WEIGHTS") and (earlier := Run(settings["MODEL.INIT_WEIGHTS"])).path.is_dir():
        settings["MODEL.INIT_WEIGHTS"] = str(earlier.checkpoint())  # the rest of that folder may change
    if (names := settings.pop(_MORE_LABELS, None)) is not None:
        tables = tuple(table for name in names for table in _label_tables(name))
        if tables or not names:  # Only an explicitly empty list drops a run's labels.
            settings[_MORE_LABELS] = tables
    if "MODEL.BACKBONE.NAME" in settings:
        settings["MODEL.BACKBONE.NAME"] = settings["MODEL.BACKBONE.NAME"].removeprefix("timm/")
    return settings


def reconcile_with_stored(given: Settings, stored: Layer) -> Settings:
    """Return the given settings, adjusted for the two keys whose meaning depends on a stored run's.

    Tables in DATASET.MORE_LABELS add to the run's own. Dassl's name for a benchmark becomes SemAlign's, unless the
    run was started on Dassl's reader, which it then keeps.
    """
    given = dict(given)
    if (name := given.get("DATASET.NAME")) in DASSL_BENCHMARK_NAMES and name != stored.get("DATASET.NAME"):
        given["DATASET.NAME"] = DASSL_BENCHMARK_NAMES[name]
    if tables := given.get(_MORE_LABELS):
        given[_MORE_LABELS] = (*(table for table in stored.get(_MORE_LABELS, ()) if table not in tables), *tables)
    return given


def log_stored_choices(cfg: Config, run: Run) -> None:
    """Log the settings that an earlier command chose and this one leaves out, since they still apply."""
    keys = [key for key in run.record.chosen if cfg.origin(key) is Origin.STORED and key != _MORE_LABELS]
    if kept := [f"{key} {list(cfg[key]) if isinstance(cfg[key], tuple) else cfg[key]}" for key in keys]:
        logger.info(f"These settings are kept from the run in {run.path}: {join_names(kept, len(kept))}.")


def find_overrides(cfg: Config, expected: Mapping[str, Any] | None = None) -> Settings:
    """Return the settings that differ from the defaults of the run's protocol. result.json calls them "departures".

    Args:
        cfg: A training run's config.
        expected: The defaults that were derived from the data. A key at such a value is not an override.
    """
    protocol = {key: cfg[key] for key in ("TRAINER.NAME", "DATASET.NAME", "DATASET.PROTOCOL", "OPTIM.MAX_EPOCH")}
    defaults = build_config(stored=protocol).values | dict(expected or {})
    defaults |= {"DATASET.PROTOCOL": "paper", "OPTIM.MAX_EPOCH": cfg.options["OPTIM.MAX_EPOCH"].default}
    return differing_settings(cfg, defaults)


def differing_settings(cfg: Config, defaults: Settings) -> Settings:
    """Return the settings that affect the result and differ from `defaults`.

    Those that every report states anyway, such as the dataset and the seed, are left out. A file is given by its name
    and fingerprint rather than by its path.
    """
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
        and comparable(key, settings[key]) != comparable(key, defaults.get(key, option.default))
    }


def _label_tables(name: str) -> tuple[str, ...]:
    """Return the table itself or, for a run folder, the files in which that run keeps its extra labels."""
    return Run(name).settings[_MORE_LABELS] if Path(name).expanduser().is_dir() else (name,)
