"""The config of a fit. It has a training run's keys for the data and the backbone, but none of the training keys."""

from collections.abc import Sequence
from dataclasses import replace

from semalign.config.config import Config, Settings
from semalign.config.dassl_keys import KeyTranslator
from semalign.config.keys import FIT, FIT_OPTIONS, SHARED_OPTIONS
from semalign.config.merging import check_for_ignored_settings, last_given, validate_list_settings
from semalign.config.option import Scope, in_scope
from semalign.errors import SemAlignError, count_of, join_names
from semalign.runs.run import Run
from semalign.setup.resolve import Layer, differing_settings, resolve
from semalign.utils.log import logger

DEFAULT_BACKBONE = "google/siglip-base-patch16-224"
FIT_COMMAND_OPTIONS = in_scope(SHARED_OPTIONS | FIT_OPTIONS, Scope.FIT)  # every key that `semalign fit` reads


def fit_config(*layers: Layer) -> Config:
    """Build the config of a fit. Keys that only training reads are ignored, with a warning.

    Args:
        *layers: Settings by dotted key, such as {"DATASET.ROOT": "images"}. Later layers override earlier ones. If
            OUTPUT_DIR already holds a fit, keys that no layer gives keep their stored values.

    Raises:
        SemAlignError: If a setting is invalid, or OUTPUT_DIR holds a training run.
    """
    translator = KeyTranslator(SHARED_OPTIONS | FIT_OPTIONS, "TRAINER.FIT")
    cfg = resolve(
        translator, [*layers, {"TRAINER.NAME": FIT}], _stored(layers), {"MODEL.BACKBONE.NAME": DEFAULT_BACKBONE}
    )
    if cfg["MODEL.INIT_WEIGHTS"] or cfg["RESUME"]:
        raise SemAlignError("A fit cannot start from an earlier run. Leave out MODEL.INIT_WEIGHTS and --resume.")
    training_defaults = {
        key: option.default for key, option in SHARED_OPTIONS.items() if key not in FIT_COMMAND_OPTIONS
    }
    if ignored := [key for key, default in training_defaults.items() if cfg.is_given(key) and cfg[key] != default]:
        logger.warning(f"The fit ignores {count_of(len(ignored), 'training setting')}: {join_names(ignored, 12)}.")
    cfg = replace(cfg.with_values(training_defaults), options=FIT_COMMAND_OPTIONS, method_name=FIT)
    validate_list_settings(cfg.values, None)
    check_for_ignored_settings(cfg)
    return cfg


def fit_overrides(cfg: Config) -> Settings:
    """Return the settings that differ from the defaults of a fit on the same dataset and backbone."""
    task = {key: cfg[key] for key in ("DATASET.NAME", "DATASET.PROTOCOL", "MODEL.BACKBONE.NAME")}
    return differing_settings(cfg, fit_config(task | {"OUTPUT_DIR": ""}).values | {"DATASET.PROTOCOL": "paper"})


def earlier_fit(layers: Sequence[Layer]) -> Run | None:
    """Return the fit that is stored in the OUTPUT_DIR of these layers of settings, or None if there is no run there.

    Raises:
        SemAlignError: If the folder holds a training run.
    """
    run = Run.first_of(last_given(layers, "OUTPUT_DIR"), given=layers)
    if run and not run.is_fit:
        trainer = run.record.identity["TRAINER.NAME"]
        raise SemAlignError(f"{run.path} holds a run of {trainer}. Choose another --output-dir.")
    return run


def _stored(layers: Sequence[Layer]) -> Settings:
    """Return the earlier fit's settings, except those derived from its images, which must follow the current ones."""
    if (run := earlier_fit(layers)) is None:
        return {}
    stored = run.settings_for(FIT_COMMAND_OPTIONS)
    return {
        key: value
        for key, value in stored.items()
        if key in run.record.chosen or not FIT_COMMAND_OPTIONS[key].depends_on_data
    }
