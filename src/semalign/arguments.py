"""The arguments that `train`, `fit` and `check` share, on the command line and in Python.

`Arguments` turns them into layers of settings: a list of `{config key: value}` in which later layers win. Whatever no
layer sets takes its stored value if the output folder holds a run, and otherwise its default.
"""

import logging
import numbers
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from semalign.config.config import Config, Settings
from semalign.config.files import read_dataset_settings, read_settings
from semalign.config.keys import FIT, FOLDER, SHARED_OPTIONS
from semalign.config.merging import last_given
from semalign.config.option import AUTO, Scope, in_scope
from semalign.data.benchmarks import BENCHMARKS, dataset_config
from semalign.data.folder.label_table import is_review_table
from semalign.data.registry import total_labels
from semalign.errors import SemAlignError
from semalign.fitting.config import fit_config
from semalign.fitting.distillation import teacher_settings
from semalign.methods import find_method
from semalign.runs.run import Run
from semalign.setup.resolve import run_config
from semalign.utils import limits
from semalign.utils.files import read_text, read_yaml
from semalign.utils.fingerprints import locate
from semalign.utils.log import log_level, logger

Names = str | Path | Sequence[str | Path] | None

_NUM_LABELED = "DATASET.NUM_LABELED"
_KEY_OF_ARGUMENT = {
    "root": "DATASET.ROOT",
    "output_dir": "OUTPUT_DIR",
    "resume": "RESUME",
    "seed": "SEED",
    "source_domains": "DATASET.SOURCE_DOMAINS",
    "target_domains": "DATASET.TARGET_DOMAINS",
    "transforms": "INPUT.TRANSFORMS",
    "trainer": "TRAINER.NAME",
    "backbone": "MODEL.BACKBONE.NAME",
    "head": "MODEL.HEAD.NAME",
}


@dataclass(frozen=True, kw_only=True)
class Arguments:
    """What a user asked for. Each field is the flag of the same name, and None means that it was not given.

    `settings` holds the `KEY VALUE` pairs. As in Dassl, the pairs win over the flags, the flags over `config_file`, and
    that over the dataset's file.
    """

    root: str | Path | None = None
    output_dir: str | Path | None = None
    dataset: str | Path | None = None
    dataset_config_file: str | Path | None = None
    config_file: str | Path | None = None
    table: str | Path | None = None
    labels: Names = None
    classes: Names = None
    labels_per_class: int | None = None
    source_domains: Sequence[str] | None = None
    target_domains: Sequence[str] | None = None
    seed: int | None = None
    trainer: str | None = None
    backbone: str | Path | None = None
    resume: str | None = None
    transforms: Sequence[str] | None = None
    head: str | None = None
    settings: Settings = field(default_factory=dict)

    def __post_init__(self) -> None:
        if isinstance(self.classes, Mapping):
            raise SemAlignError("`classes` takes a list of names or a file. Put descriptions in a YAML file.")
        if not isinstance(self.labels_per_class, numbers.Integral | None):
            raise SemAlignError(f"`labels_per_class` must be a whole number, not {self.labels_per_class!r}.")
        if self.table == "":
            raise SemAlignError("--table is empty. Name a file, or leave the flag out.")

    @property
    def trainer_name(self) -> str:
        """The trainer that a flag, a pair or a config file names, or else the default one."""
        return last_given(self._layers(read_settings), "TRAINER.NAME")

    @property
    def student_settings(self) -> Settings:
        """The settings that `fit --distill` passes on to its student."""
        return self._config_file_settings() | self.settings

    def train_layers(self) -> list[Settings]:
        """Return the layers of settings for a training run."""
        layers = self._with_data_flags(_with_default_dataset(self._layers(read_settings)), self.trainer_name)
        return self._with_label_budget(layers, training_data_config)

    def fit_layers(self, distill: str | None = None) -> list[Settings]:
        """Return the layers of settings for a fit. With `distill`, the student's settings are left out."""
        dataset, config, flags, pairs = self._layers(read_dataset_settings)
        if distill:
            config, pairs = teacher_settings(config), teacher_settings(pairs)
        layers = self._with_data_flags(_with_default_dataset([dataset, config, flags, pairs]), FIT)
        return self._with_label_budget(layers, fit_config)

    def eval_layers(self) -> list[Settings]:
        """Return the layers of settings for `--eval-only`, where the stored model has its dataset and its classes."""
        if self.classes or self.labels_per_class is not None:
            raise SemAlignError("--classes and --labels-per-class have no effect with --eval-only. Leave them out.")
        return self._with_data_flags(self._layers(read_dataset_settings), self.trainer_name)

    def _layers(self, read_dataset_file: Callable[[str | Path], Settings]) -> list[Settings]:
        """Return the four layers that Dassl has too: the dataset's file, the config file, the flags and the pairs."""
        dataset_file = dataset_config(str(self.dataset)) if self.dataset else self.dataset_config_file
        values = {key: getattr(self, name) for name, key in _KEY_OF_ARGUMENT.items()}
        flags = {key: value for key, value in values.items() if value not in (None, "")}
        dataset = read_dataset_file(dataset_file) if dataset_file else {}
        return [dataset, self._config_file_settings(), flags, self.settings]

    def _config_file_settings(self) -> Settings:
        return read_settings(self.config_file) if self.config_file else {}

    def _with_data_flags(self, layers: list[Settings], trainer: str) -> list[Settings]:
        """Add the settings of --table, --labels and --classes, below the pairs."""
        stored = run.settings if (run := Run.resumed_by(layers)) else {}
        root, dataset = (last_given([stored, *layers], key) for key in ("DATASET.ROOT", "DATASET.NAME"))
        flags = _table_settings(root, str(self.table or ""), _as_list(self.labels))
        flags |= _class_settings(_as_list(self.classes), trainer, is_folder=dataset == FOLDER)
        return [*layers[:-1], flags, layers[-1]]

    def _with_label_budget(self, layers: list[Settings], resolve: Callable[..., Config]) -> list[Settings]:
        """Add the total number of labels that --labels-per-class comes to. For a folder, that means listing it."""
        if self.labels_per_class is None:
            return layers
        with log_level(logging.ERROR):  # The command resolves its config again, and logs then.
            cfg = resolve(*layers)
        if cfg["DATASET.NAME"] not in ("", FOLDER, *BENCHMARKS):
            raise SemAlignError(
                f"--labels-per-class cannot count the classes of {cfg['DATASET.NAME']}. "
                f"Give the total number of labels as {_NUM_LABELED}."
            )
        total = total_labels(cfg, self.labels_per_class)
        if _NUM_LABELED in self.settings and cfg[_NUM_LABELED] != total:
            raise SemAlignError(
                f"--labels-per-class {self.labels_per_class} makes {total:,} labels in all, but {_NUM_LABELED} is "
                f"{cfg[_NUM_LABELED]}. Leave out one of them."
            )
        return [*layers, {_NUM_LABELED: total}]


def training_data_config(*layers: Settings) -> Config:
    """Resolve the data settings of a training run alone, so that one of Dassl's own trainers can use them too."""
    keys = {*in_scope(SHARED_OPTIONS, Scope.DATA), "OUTPUT_DIR", "RESUME"}
    if not last_given(layers, "TRAINER.NAME").startswith("dassl:"):
        keys.add("TRAINER.NAME")
    return run_config(*({key: value for key, value in layer.items() if key in keys} for layer in layers))


def _with_default_dataset(layers: list[Settings]) -> list[Settings]:
    """Read ROOT as a folder of your own images, unless the command or the stored run names a dataset."""
    if last_given(layers, "DATASET.NAME") or Run.resumed_by(layers):
        return layers
    if not last_given(layers, "DATASET.ROOT"):
        raise SemAlignError(
            "No images are named. Give ROOT, the folder of your images, straight after the command.\n"
            "For a benchmark, ROOT is the folder that you downloaded it to; add --dataset, such as --dataset pacs."
        )
    return [{"DATASET.NAME": FOLDER}, *layers]


def _table_settings(root: str, table: str, labels: list[str]) -> Settings:
    """Return the settings of --table and --labels. A table from `suggest` or `audit` adds labels, under either flag."""
    settings: Settings = {}
    if table and is_review_table(Path(locate(table, root))):
        labels = [table, *labels]
    elif table:
        settings |= {"DATASET.TABLE": table, "DATASET.LAYOUT": AUTO}
    if labels:
        settings["DATASET.MORE_LABELS"] = [locate(name, root) for name in labels]
    return settings


def _class_settings(words: list[str], trainer: str, *, is_folder: bool) -> Settings:
    """Return the settings of --classes, which takes names, a text file of names, or a YAML file of descriptions."""
    if len(words) != 1:
        return {"DATASET.CLASSES": [word.strip(",") for word in words]} if words else {}
    file = Path(words[0]).expanduser()
    if file.suffix.lower() in (".yaml", ".yml"):
        names = list(read_yaml(file, only_text=True))
        # A benchmark has its own classes, which the file only describes.
        return ({"DATASET.CLASSES": names} if is_folder else {}) | _description_settings(file, trainer)
    if file.suffix.lower() == ".txt":
        return {"DATASET.CLASSES": read_text(file, limits.YAML_BYTES).splitlines()}
    return {"DATASET.CLASSES": words[0].split(",")}


def _description_settings(file: Path, trainer: str) -> Settings:
    if trainer == FIT:
        return {"TRAINER.FIT.DESCRIPTIONS": str(file)}
    if not trainer.startswith("dassl:") and "DESCRIPTIONS" in (method := find_method(trainer)).options:
        return {f"{method.node()}.DESCRIPTIONS": str(file)}
    logger.info(f"{trainer} reads no text, so the descriptions in {file} are not used.")
    return {}


def _as_list(names: Names) -> list[str]:
    return [str(names)] if isinstance(names, str | Path) else [str(name) for name in names or ()]
