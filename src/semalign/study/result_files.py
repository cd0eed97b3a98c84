"""What a report takes from each result.json."""

import json
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from semalign.config.keys import FIT
from semalign.config.tree import Settings
from semalign.data.benchmarks import BENCHMARKS
from semalign.data.names import FOLDER
from semalign.errors import SemAlignError
from semalign.log import logger
from semalign.runs.folder import RunFolder, read_result

ALL_LABELS = -1
TARGET, HELD_OUT, TEST_PART = "Target accuracy", "Held-out source accuracy", "Test accuracy"
PAPERS = "as in the paper"
# Rows that show what a table's methods lie between. Each is ERM, with a label and a setting.
_EVERY_LABEL = "DATALOADER.TRAIN_X.EVERY_LABEL"
REFERENCES: dict[str, tuple[str, Settings]] = {
    "every_label": ("Every label", {_EVERY_LABEL: True}),
    "probe": ("Frozen probe", {"MODEL.BACKBONE.TRAINED_BLOCKS": 0}),
}


class Folder(NamedTuple):
    """Own images. A benchmark has neither part."""

    identity: str = ""  # a digest of the images and labels; or their root, where a result has none
    name: str = ""


@dataclass(frozen=True)
class Result:
    path: Path
    label: str
    dataset: str
    folder: Folder
    num_labeled: int
    labels_per_class: float
    sources: tuple[str, ...]
    targets: tuple[str, ...]
    measure: str  # what the accuracy is of
    seed: int
    accuracy: float
    held_out_accuracies: tuple[float, ...]  # one for each source
    held_out_labels: int | None
    split: str  # the labeled images, and how many are unlabeled
    is_generated: bool
    settings: dict[str, str]  # the precision, and all that departs from the paper
    files: dict[str, str]  # the digests of a user's code, and of weights that no setting shows
    predicts_only: str | None
    epoch_seconds: float
    origin: str  # of a model that rests on a large pretrained one, and so has a column of its own
    device: str

    @property
    def target(self) -> str:
        return target_name(self.targets)

    @property
    def run_folder(self) -> Path:
        return self.path.parent.resolve()

    @property
    def is_reference(self) -> bool:
        return _EVERY_LABEL in self.settings or any(self.label == label for label, _ in REFERENCES.values())

    @classmethod
    def from_json(cls, path: Path, stored: dict[str, Any]) -> "Result":
        split = stored["split"]
        has_all_labels = stored.get("all_labels", split["origin"] == "found") and stored["dataset"] not in BENCHMARKS
        is_held_out = stored["evaluated_on"] == "held-out source images"
        return cls(
            path=path,
            label=str(stored["label"]),
            dataset=str(stored["dataset"]),
            folder=_folder_of(path, stored),
            num_labeled=ALL_LABELS if has_all_labels else int(stored["num_labeled"]),
            labels_per_class=stored["num_labeled"] / len(stored["sources"]) / len(stored["classes"]),
            sources=tuple(stored["sources"]),
            targets=tuple(stored["targets"]),
            measure=HELD_OUT if is_held_out else TARGET if stored["targets"] else TEST_PART,
            seed=int(stored["seed"]),
            accuracy=float(stored["accuracy"]),
            held_out_accuracies=tuple(stored.get("val_accuracy_by_source", {}).values()),
            held_out_labels=stored.get("val_labels"),
            split=f"{split['sha256'][:12]} with {split['unlabeled']:,} unlabeled images",
            is_generated=split["origin"] == "generated",
            settings=_settings_of(stored),
            files=dict(stored.get("method_files", {})),
            predicts_only=stored.get("predicts_only"),
            epoch_seconds=stored.get("seconds") or statistics.median(epoch["seconds"] for epoch in stored["history"]),
            origin=_origin_of(stored),
            device=str(stored["device"]),
        )


def read_results(folders: Sequence[Path]) -> Iterable[Result]:
    for folder in folders:
        if not folder.is_dir():
            raise SemAlignError(f"{folder} is not a folder. Name a sweep's --output-dir.")
    for path in sorted({path.resolve(): path for folder in folders for path in folder.rglob("result.json")}.values()):
        stored = read_result(path)
        try:
            if stored["accuracy"] is None:
                logger.warning(f"{path} was evaluated on nothing, and is left out.")
            else:
                yield Result.from_json(path, stored)
        except (KeyError, TypeError, ValueError, ZeroDivisionError) as error:
            raise SemAlignError(f"{path} is damaged ({error!r}). Delete it, and run its command again.") from None


def _origin_of(stored: dict[str, Any]) -> str:
    return {FIT: f"frozen {stored['backbone']}", "Distill": "distilled"}.get(stored["trainer"], "")


def _settings_of(stored: dict[str, Any]) -> dict[str, str]:
    settings = stored["departures"] | {"TRAIN.PRECISION": stored["precision"]}
    unstated = {"DATASET.TABLE", "TRAINER.DISTILL.PROBABILITIES"}  # these follow the folder and the split
    if settings.get("OPTIM.LR_SCHEDULER") == "cosine_steps":  # the other optimisers follow it
        unstated |= {key for key in settings if key.endswith("_OPTIM.LR_SCHEDULER") and settings[key] == "cosine_steps"}
    if not stored.get("text_encoder"):  # a sweep names one for every row, even those that read no text
        unstated.add("TRAINER.SEMALIGN.TEXT_ENCODER")
    kept = {key: value for key, value in settings.items() if key not in unstated}
    return {key: value if isinstance(value, str) else json.dumps(value) for key, value in kept.items()}


def _folder_of(path: Path, stored: dict[str, Any]) -> Folder:
    if "folder" in stored:
        return Folder(stored["folder"]["sha256"], stored["folder"]["name"])
    run = RunFolder(path.parent)
    if stored["dataset"] != FOLDER or not run.config.exists():
        return Folder()
    root, table = run.read_settings()["DATASET.ROOT"], stored["departures"].get("DATASET.TABLE")
    return Folder(f"{root}, {table}" if table else root, Path(root).name)


def target_name(targets: Sequence[str]) -> str:
    return "+".join(targets) or "no target"


def differing_keys(results: Sequence[Result]) -> list[str]:
    keys = sorted({key for result in results for key in result.settings})
    return [key for key in keys if len({result.settings.get(key) for result in results}) > 1]


def describe(result: Result, keys: Sequence[str]) -> str:
    return ", ".join(f"{short_key(key)} {result.settings.get(key, PAPERS)}" for key in keys)


def short_key(key: str) -> str:
    """Without the trainer's node, which a row's name already tells."""
    return key.split(".", 2)[2] if key.startswith("TRAINER.") and key.count(".") > 1 else key
