"""A fit's config. It has a run's keys for the data and the backbone, and none of those for training."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from semalign.config.config import Config, Settings
from semalign.config.dassl_keys import KeyTranslator
from semalign.config.keys import FIT, FIT_OPTIONS, SHARED_OPTIONS
from semalign.config.merging import check_for_ignored_settings, last_given, validate_list_settings
from semalign.config.option import AUTO, Scope, in_scope
from semalign.data.folder.label_table import is_review_table
from semalign.errors import SemAlignError, join_names
from semalign.runs.run import Run
from semalign.setup.resolve import Layer, differing_settings, resolve
from semalign.utils import limits
from semalign.utils.files import read_text, read_yaml
from semalign.utils.fingerprints import locate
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


def table_settings(root: str, table: str, labels: Sequence[str]) -> Settings:
    """For --table and --labels. A table that `suggest` or `audit` wrote holds more labels, under either flag."""
    settings: Settings = {}
    if table and is_review_table(Path(locate(table, root))):
        labels = [table, *labels]
    elif table:
        settings |= {"DATASET.TABLE": table, "DATASET.LAYOUT": AUTO}
    return settings | ({"DATASET.MORE_LABELS": [locate(each, root) for each in labels]} if labels else {})


def earlier_fit(layers: Sequence[Layer]) -> Run | None:
    """The fit in the command's output folder, if there is one."""
    run = Run.first_of(last_given(layers, "OUTPUT_DIR"), given=layers)
    if run and not run.is_fit:
        trainer = run.record.identity["TRAINER.NAME"]
        raise SemAlignError(f"{run.path} holds a run of {trainer}. Choose another --output-dir.")
    return run


def class_settings(words: Sequence[str]) -> Settings:
    """For --classes: names, a file with one on each line, or a YAML file of descriptions."""
    if len(words) != 1:
        return {"DATASET.CLASSES": [word.strip(",") for word in words]} if words else {}
    file = Path(words[0]).expanduser()
    if file.suffix.lower() in (".yaml", ".yml"):
        return {"DATASET.CLASSES": list(read_yaml(file, only_text=True)), "TRAINER.FIT.DESCRIPTIONS": str(file)}
    if file.suffix.lower() == ".txt":
        return {"DATASET.CLASSES": read_text(file, limits.YAML_BYTES).splitlines()}
    return {"DATASET.CLASSES": words[0].split(",")}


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
