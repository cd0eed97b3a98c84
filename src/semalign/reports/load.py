"""What a report takes from each result.json."""

import json
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from semalign.config.config import Settings
from semalign.config.keys import FIT, short_key
from semalign.errors import SemAlignError
from semalign.runs.result import Result
from semalign.runs.run import RESULT, STUDENT, Run
from semalign.utils.log import logger

ALL_LABELS = -1
TARGET, HELD_OUT, TEST_PART = "Target accuracy", "Held-out source accuracy", "Test accuracy"
_MEASURES = {"target": TARGET, "held_out": HELD_OUT, "test": TEST_PART}
PAPERS = "as in the paper"
_DISTILL = "Distill"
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
class ReportedRun:
    """A finished run, in the terms by which a report sorts and compares runs."""

    path: Path
    label: str
    trainer: str
    dataset: str
    folder: Folder
    classes: tuple[str, ...]
    num_labeled: int
    labels_per_class: float
    added_labels: int  # that joined a drawn split, so that its classes no longer have equally many
    sources: tuple[str, ...]
    targets: tuple[str, ...]
    measure: str  # what the accuracy is of
    seed: int
    accuracy: float
    held_out_accuracies: tuple[float, ...]  # one for each source
    held_out_labels: int | None
    split: str  # the labeled images, and how many are unlabeled
    is_generated: bool
    scored_count: int | None  # the number of images behind the accuracy
    scored_images: str | None  # their digest
    scored_on: str | None  # a digest that covers the held-out images too, which is all that older results have
    overlap_unknown: bool
    settings: dict[str, str]  # the precision, and all that departs from the paper
    files: dict[str, str]  # the digests of a user's code, and of weights that no setting shows
    predicts_only: str | None
    epoch_seconds: float
    origin: str  # what gives it a column of its own: a large pretrained model behind it, and inputs that differ
    inputs: dict[str, str]  # its groups and its teacher, in words, where the result tells them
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
    def of(cls, path: Path, result: Result, teacher: Mapping[str, Any] | None) -> "ReportedRun":
        assert result.accuracy is not None
        split, scored_on = result.split, result.scored_on or {}
        return cls(
            path=path,
            label=str(result.label),
            trainer=str(result.trainer),
            dataset=str(result.dataset),
            folder=Folder(result.folder["sha256"], result.folder["name"]) if result.folder else Folder(),
            classes=tuple(result.classes),
            num_labeled=ALL_LABELS if result.all_labels else int(result.num_labeled),
            labels_per_class=result.num_labeled / len(result.sources) / len(result.classes),
            added_labels=result.added_labels,
            sources=tuple(result.sources),
            targets=tuple(result.targets),
            measure=_MEASURES[result.measure],
            seed=int(result.seed),
            accuracy=float(result.accuracy),
            held_out_accuracies=tuple((result.val_accuracy_by_source or {}).values()),
            held_out_labels=result.val_labels,
            split=f"{split['sha256'][:12]} with {split['unlabeled']:,} unlabeled images",
            is_generated=split["origin"] == "generated",
            scored_count=scored_on.get("images"),
            scored_images=result.scored_images_sha256,
            scored_on=scored_on.get("sha256"),
            overlap_unknown=result.overlap_unknown,
            settings=_settings_of(result),
            files=dict(result.method_files or {}),
            predicts_only=result.predicts_only,
            epoch_seconds=result.seconds or statistics.median(epoch["seconds"] for epoch in result.history),
            origin={FIT: f"frozen {result.backbone}", _DISTILL: "distilled"}.get(result.trainer, ""),
            inputs=_inputs_of(result, teacher),
            device=str(result.device),
        )


def read_results(folders: Sequence[Path]) -> Iterable[ReportedRun]:
    for folder in folders:
        if not folder.is_dir():
            raise SemAlignError(f"{folder} is not a folder. Name a sweep's --output-dir.")
    runs = {run.path.resolve(): run for folder in folders for run in Run.finished_below(folder)}
    for run in sorted(runs.values(), key=lambda run: run.path):
        path = run.path / RESULT
        try:
            if run.result is None or run.result.accuracy is None:
                logger.warning(f"{path} was evaluated on nothing, and is left out.")
            else:
                yield ReportedRun.of(path, run.result, _teacher_of(run.path, run.result))
        except (KeyError, TypeError, ValueError, ZeroDivisionError) as error:
            raise SemAlignError(f"{path} is damaged ({error!r}). Delete it, and run its command again.") from None


def _teacher_of(folder: Path, result: Result) -> Mapping[str, Any] | None:
    """A student whose result does not name its teacher lies in that fit's folder, unless it has been moved."""
    if result.trainer != _DISTILL:
        return None
    if "teacher" in result.extras:
        return result.extras["teacher"]
    folder = folder.resolve()
    around = Run(folder.parent).result if folder.name == STUDENT[0] else None
    return around.as_teacher() if around and around.trainer == FIT else None


def _inputs_of(result: Result, teacher: Mapping[str, Any] | None) -> dict[str, str]:
    inputs = {}
    if teacher:
        model = f"random {teacher['backbone']}" if teacher["weights"] == "random" else teacher["weights"]
        settings = [f"{short_key(key)} {value}" for key, value in sorted(_in_words(teacher["departures"]).items())]
        inputs["teacher"] = f"{model} with {' and '.join(settings)}" if settings else model
    if groups := result.groups:
        inputs["groups"] = f"{groups['count']:,} ({groups['sha256'][:6]})" if groups["count"] else "none"
    return inputs


def _settings_of(result: Result) -> dict[str, str]:
    settings = result.departures | {"TRAIN.PRECISION": result.precision}
    unstated = {"TRAINER.DISTILL.PROBABILITIES"}  # it follows the split
    if settings.get("OPTIM.LR_SCHEDULER") == "cosine_steps":  # the other optimisers follow it
        unstated |= {key for key in settings if key.endswith("_OPTIM.LR_SCHEDULER") and settings[key] == "cosine_steps"}
    if not result.text_encoder:  # a sweep names one for every row, even those that read no text
        unstated.add("TRAINER.SEMALIGN.TEXT_ENCODER")
    return _in_words({key: value for key, value in settings.items() if key not in unstated})


def _in_words(settings: Settings) -> dict[str, str]:
    return {key: value if isinstance(value, str) else json.dumps(value) for key, value in settings.items()}


def target_name(targets: Sequence[str]) -> str:
    return "+".join(targets) or "no target"


def differing_keys(results: Sequence[ReportedRun]) -> list[str]:
    keys = sorted({key for result in results for key in result.settings})
    return [key for key in keys if len({result.settings.get(key) for result in results}) > 1]


def describe(result: ReportedRun, keys: Sequence[str]) -> str:
    return ", ".join(f"{short_key(key)} {result.settings.get(key, PAPERS)}" for key in keys)
