"""A fit's config. It has a run's keys for the data and the backbone, and none of those for training."""

from collections.abc import Sequence
from dataclasses import replace

from semalign.config.config import Config, Settings
from semalign.config.dassl_keys import KeyTranslator
from semalign.config.keys import FIT, FIT_OPTIONS, SHARED_OPTIONS
from semalign.config.merging import check_for_ignored_settings, last_given, validate_list_settings
from semalign.config.option import Scope, in_scope
from semalign.errors import SemAlignError, join_names
from semalign.runs.run import Run
from semalign.setup.resolve import Layer, differing_settings, resolve
from semalign.utils.log import logger

DEFAULT_BACKBONE = "google/siglip-base-patch16-224"
FIT_COMMAND_OPTIONS = in_scope(SHARED_OPTIONS | FIT_OPTIONS, Scope.FIT)


def fit_config(*layers: Layer) -> Config:
    """From flat settings, later over earlier. In a fit's folder, keys that are not given take their stored values."""
    translator = KeyTranslator(SHARED_OPTIONS | FIT_OPTIONS, "TRAINER.FIT")
    cfg = resolve(
        translator, [*layers, {"TRAINER.NAME": FIT}], _stored(layers), {"MODEL.BACKBONE.NAME": DEFAULT_BACKBONE}
    )
    if cfg["MODEL.INIT_WEIGHTS"] or cfg["RESUME"]:
        raise SemAlignError("A fit starts from no earlier run. Leave out MODEL.INIT_WEIGHTS and --resume.")
    for_training = {key: option.default for key, option in SHARED_OPTIONS.items() if key not in FIT_COMMAND_OPTIONS}
    if unheeded := [key for key, default in for_training.items() if cfg.is_given(key) and cfg[key] != default]:
        logger.warning(f"These are for training, and a fit does not use them: {join_names(unheeded, 12)}.")
    cfg = replace(cfg.with_values(for_training), options=FIT_COMMAND_OPTIONS, method_name=FIT)
    validate_list_settings(cfg.values, None)
    check_for_ignored_settings(cfg)
    return cfg


def fit_overrides(cfg: Config) -> Settings:
    """From a fit's own defaults for its dataset and backbone."""
    task = {key: cfg[key] for key in ("DATASET.NAME", "DATASET.PROTOCOL", "MODEL.BACKBONE.NAME")}
    return differing_settings(cfg, fit_config(task | {"OUTPUT_DIR": ""}).values | {"DATASET.PROTOCOL": "paper"})


def earlier_fit(layers: Sequence[Layer]) -> Run | None:
    """The fit in the command's output folder, if there is one."""
    run = Run.first_of(last_given(layers, "OUTPUT_DIR"), given=layers)
    if run and not run.is_fit:
        trainer = run.record.identity["TRAINER.NAME"]
        raise SemAlignError(f"{run.path} holds a run of {trainer}. Choose another --output-dir.")
    return run


def _stored(layers: Sequence[Layer]) -> Settings:
    """What followed from the earlier fit's images is decided anew from today's."""
    if (run := earlier_fit(layers)) is None:
        return {}
    stored = run.settings_for(FIT_COMMAND_OPTIONS)
    return {
        key: value
        for key, value in stored.items()
        if key in run.record.chosen or not FIT_COMMAND_OPTIONS[key].depends_on_data
    }
