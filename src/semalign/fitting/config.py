"""A fit's config. It has a run's keys for the data and the backbone, and none of those for training."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from yacs.config import CfgNode

from semalign import limits
from semalign.config.keys import FIT, FIT_OPTIONS, SHARED_OPTIONS
from semalign.config.layers import check_lists, last_given, refuse_unheeded
from semalign.config.option import AUTO
from semalign.config.translation import Translator
from semalign.config.tree import Settings, flatten, frozen
from semalign.data.more_labels import is_for_review
from semalign.engine.configure import settings_from
from semalign.engine.departures import differences
from semalign.errors import SemAlignError, some
from semalign.files import read_text, read_yaml
from semalign.fingerprints import locate
from semalign.log import logger
from semalign.runs.earlier_run import EarlierRun
from semalign.runs.identity import Setup

USUAL_BACKBONE = "google/siglip-base-patch16-224"

_HEEDED = (
    *("SEED", "OUTPUT_DIR", "USE_CUDA", "LABEL", "TRAINER.", "DATASET.", "DATALOADER.NUM_WORKERS", "TRAIN.PRECISION"),
    *("INPUT.SIZE", "INPUT.FIT", "INPUT.VALUE_RANGE", "INPUT.PIXEL_", "TEST.SPLIT", "TEST.PER_CLASS_RESULT"),
    *("MODEL.BACKBONE.NAME", "MODEL.BACKBONE.PRETRAINED", "MODEL.BACKBONE.WEIGHTS"),
)
OPTIONS = {key: option for key, option in (SHARED_OPTIONS | FIT_OPTIONS).items() if key.startswith(_HEEDED)}
# With others of these it is another experiment, whose result must not take this one's place.
_OF_THE_EXPERIMENT = ("SEED", "DATASET.NAME", "DATASET.TARGET_DOMAINS", "DATASET.SPLIT_SEED", "MODEL.", "INPUT.SIZE")


def fit_config(*layers: Mapping[str, Any]) -> CfgNode:
    """From flat settings, later over earlier. In a fit's folder, keys that are not given take their stored values."""
    start = {"MODEL.BACKBONE.NAME": USUAL_BACKBONE} | _stored(layers)
    translator = Translator(SHARED_OPTIONS | FIT_OPTIONS, "TRAINER.FIT")
    settings = settings_from([start, *layers, {"TRAINER.NAME": FIT}], translator)
    if settings["MODEL.INIT_WEIGHTS"] or settings["RESUME"]:
        raise SemAlignError("A fit starts from no earlier run. Leave out MODEL.INIT_WEIGHTS and --resume.")
    defaults = {key: option.default for key, option in SHARED_OPTIONS.items() if key not in OPTIONS}
    given = {key for layer in layers for key in layer}
    if unheeded := [key for key in defaults if key in given and settings[key] != defaults[key]]:
        logger.info(f"These are for training, and a fit does not use them: {some(unheeded, 12)}.")
    settings |= defaults
    check_lists(settings, None)
    refuse_unheeded(settings)
    return frozen(settings)


def setup_of_fit(cfg: CfgNode) -> Setup:
    settings = {key: value for key, value in flatten(cfg).items() if key in OPTIONS}
    return Setup(settings=settings, options=OPTIONS, method_name=FIT, has_shipped_name=True, code_digest="")


def departures_of_fit(cfg: CfgNode) -> Settings:
    """From a fit's own defaults for its dataset and backbone."""
    settings = flatten(cfg)
    task = {key: settings[key] for key in ("DATASET.NAME", "DATASET.PROTOCOL", "MODEL.BACKBONE.NAME")}
    usual = flatten(fit_config(task | {"OUTPUT_DIR": ""})) | {"DATASET.PROTOCOL": "paper"}
    return differences(setup_of_fit(cfg), usual)


def table_settings(output_dir: str, root: str, table: str, labels: Sequence[str]) -> Settings:
    """For --table and --labels. More labels add to those that the folder's fit had, and the last has its way."""
    settings: Settings = {}
    if table and is_for_review(Path(locate(table, root))):
        labels = [table, *labels]
    elif table:
        settings |= {"DATASET.TABLE": table, "DATASET.LAYOUT": AUTO}
    if labels:
        new = [locate(each, root) for each in labels]
        before = _stored([{"OUTPUT_DIR": output_dir, "DATASET.ROOT": root}]).get("DATASET.MORE_LABELS", ())
        settings["DATASET.MORE_LABELS"] = [each for each in before if each not in new] + new
    return settings


def earlier_fit(output_dir: str) -> EarlierRun | None:
    run = EarlierRun.behind(output_dir)
    if run and run.identity["TRAINER.NAME"] != FIT:
        raise SemAlignError(f"{output_dir} holds a run of {run.identity['TRAINER.NAME']}. Choose another --output-dir.")
    return run


def refuse_another_experiment(cfg: CfgNode) -> None:
    """A fit takes the place of the one in its folder only if their labels, text or images are all that differs."""
    if run := earlier_fit(cfg.OUTPUT_DIR):
        changes = setup_of_fit(cfg).changes_from(run.identity)
        if changes := [change for change in changes if change.startswith(_OF_THE_EXPERIMENT)]:
            raise run.refusal(f"other settings: {'; '.join(changes)}")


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


def _stored(layers: Sequence[Mapping[str, Any]]) -> Settings:
    run = earlier_fit(last_given(layers, "OUTPUT_DIR"))
    if run is None or not run.folder.config.exists():
        return {}
    stored = {key: value for key, value in run.settings_under(*layers).items() if key in OPTIONS}
    if not run.names_its_sources:
        stored.pop("DATASET.SOURCE_DOMAINS", None)  # a new domain joins them
    if not stored["INPUT.VALUE_RANGE"]:
        del stored["INPUT.VALUE_RANGE"]  # the new images may be the first deep ones
    return stored
