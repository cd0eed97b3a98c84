"""Load the result.json files below some folders, as the `ReportedRun`s that a report groups and compares."""

import json
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from semalign.config.config import Settings
from semalign.config.keys import FIT, short_key
from semalign.errors import SemAlignError
from semalign.runs.result import Result
from semalign.runs.run import RESULT, STUDENT, Run
from semalign.utils.log import logger

ALL_LABELS = -1  # the label budget of a run that trains on every label
PAPER_VALUE = "as in the paper"  # shown as the value of a setting that a run does not override

# What a run's accuracy was measured on, as the titles of the tables say it.
TARGET_ACCURACY = "Target accuracy"
HELD_OUT_ACCURACY = "Held-out source accuracy"
TEST_ACCURACY = "Test accuracy"
_MEASURES = {"target": TARGET_ACCURACY, "held_out": HELD_OUT_ACCURACY, "test": TEST_ACCURACY}

_DISTILL = "Distill"
_EVERY_LABEL = "DATALOADER.TRAIN_X.EVERY_LABEL"
# The reference rows that a sweep can add: a fully supervised model and a linear probe, which the methods are expected
# to lie between. Each is ERM with the given label and settings.
REFERENCES: dict[str, tuple[str, Settings]] = {
    "every_label": ("Every label", {_EVERY_LABEL: True}),
    "probe": ("Frozen probe", {"MODEL.BACKBONE.TRAINED_BLOCKS": 0}),
}


class ImageFolder(NamedTuple):
    """A user's own folder of images. Both fields are empty for a benchmark.

    Attributes:
        identity: A digest of the images and labels, or the folder's path if an older result has no digest.
        name: The folder's name.
    """

    identity: str = ""
    name: str = ""


@dataclass(frozen=True)
class ReportedRun:
    """A finished run, reduced to what a report needs to group, compare and describe it.

    Attributes:
        path: The run's result.json.
        label: The name of its row: its LABEL, or its method's name.
        trainer: The trainer that it ran.
        dataset: Its DATASET.NAME.
        image_folder: The user's folder of images, if the dataset is one.
        classes: The class names.
        num_labeled: The label budget, or `ALL_LABELS`.
        labels_per_class: That budget for each class and source domain.
        num_labels_used: The number of labels that it really had, which may be below the budget.
        added_labels: How many labels joined the split after it was drawn, which leaves its classes unbalanced.
        sources: The source domains.
        targets: The target domains. There may be none.
        measure: What `accuracy` was measured on: `TARGET_ACCURACY`, `HELD_OUT_ACCURACY` or `TEST_ACCURACY`.
        seed: Its SEED.
        accuracy: The accuracy to report, in percent.
        val_accuracies: The validation accuracy on each source domain, in percent. Empty if it has none.
        num_val_labels: The number of validation images, if the result records it.
        split: A digest of the labeled images and the number of unlabeled ones, in words.
        has_generated_split: Whether SemAlign drew the split, and did not read it from an existing file.
        num_eval_images: The number of images that `accuracy` was measured on, if the result records it.
        eval_images_digest: A digest of those images and their labels, if the result records it.
        eval_and_val_digest: A digest that also covers the validation images. Older results have only this one.
        overlap_unknown: Whether the initial weights may have been trained on the evaluation images.
        settings: TRAIN.PRECISION and every override of the paper's settings, with the values as text.
        file_digests: Digests of a user's method code, and of weight files that no setting identifies.
        predicts_only: The only class that the model predicts, if it has collapsed to one.
        epoch_seconds: The median time of an epoch, or the whole time of a fit.
        variant: What sets the run apart in a column of its own, such as "frozen <backbone>" or "distilled". Empty for
            most runs. A report appends the `inputs` that differ between runs.
        inputs: Descriptions of its image "groups" (such as patients) and its "teacher", if the result records them.
        device: The name of the CPU or GPU that it ran on.
    """

    path: Path
    label: str
    trainer: str
    dataset: str
    image_folder: ImageFolder
    classes: tuple[str, ...]
    num_labeled: int
    labels_per_class: float
    num_labels_used: int
    added_labels: int
    sources: tuple[str, ...]
    targets: tuple[str, ...]
    measure: str
    seed: int
    accuracy: float
    val_accuracies: tuple[float, ...]
    num_val_labels: int | None
    split: str
    has_generated_split: bool
    num_eval_images: int | None
    eval_images_digest: str | None
    eval_and_val_digest: str | None
    overlap_unknown: bool
    settings: dict[str, str]
    file_digests: dict[str, str]
    predicts_only: str | None
    epoch_seconds: float
    variant: str
    inputs: dict[str, str]
    device: str

    @property
    def target(self) -> str:
        """The target domains as one name, such as "photo", "photo+sketch" or "no target"."""
        return target_name(self.targets)

    @property
    def run_folder(self) -> Path:
        """The absolute path of the run's folder."""
        return self.path.parent.resolve()

    @property
    def is_reference(self) -> bool:
        """Whether the run belongs in a reference row, which is listed last and never ranked. See `REFERENCES`."""
        return _EVERY_LABEL in self.settings or any(self.label == label for label, _ in REFERENCES.values())

    @classmethod
    def from_result(cls, path: Path, result: Result, teacher: Mapping[str, Any] | None) -> "ReportedRun":
        """Build a `ReportedRun` from a result that has an accuracy.

        Args:
            path: The result.json that `result` was read from.
            result: Its contents.
            teacher: For a distilled student, its teacher as `Result.as_teacher` describes it. Otherwise None.
        """
        assert result.accuracy is not None
        scored_on = result.scored_on or {}
        folder = result.folder
        return cls(
            path=path,
            label=str(result.label),
            trainer=str(result.trainer),
            dataset=str(result.dataset),
            image_folder=ImageFolder(folder["sha256"], folder["name"]) if folder else ImageFolder(),
            classes=tuple(result.classes),
            num_labeled=ALL_LABELS if result.all_labels else int(result.num_labeled),
            labels_per_class=result.num_labeled / len(result.sources) / len(result.classes),
            num_labels_used=int(result.split["labeled"]),
            added_labels=result.added_labels,
            sources=tuple(result.sources),
            targets=tuple(result.targets),
            measure=_MEASURES[result.measure],
            seed=int(result.seed),
            accuracy=float(result.accuracy),
            val_accuracies=tuple((result.val_accuracy_by_source or {}).values()),
            num_val_labels=result.val_labels,
            split=f"{result.split['sha256'][:12]} with {result.split['unlabeled']:,} unlabeled images",
            has_generated_split=result.split["origin"] == "generated",
            num_eval_images=scored_on.get("images"),
            eval_images_digest=result.scored_images_sha256,
            eval_and_val_digest=scored_on.get("sha256"),
            overlap_unknown=result.overlap_unknown,
            settings=_reported_settings(result),
            file_digests=dict(result.method_files or {}),
            predicts_only=result.predicts_only,
            epoch_seconds=result.seconds or statistics.median(epoch["seconds"] for epoch in result.history),
            # Both rest on a large pretrained model, which makes them incomparable with the paper's runs.
            variant={FIT: f"frozen {result.backbone}", _DISTILL: "distilled"}.get(result.trainer, ""),
            inputs=_describe_inputs(result, teacher),
            device=str(result.device),
        )


def read_runs(folders: Sequence[Path]) -> Iterator[ReportedRun]:
    """Yield every finished run below the folders, once each, in order of path.

    A run that has no accuracy is skipped with a warning.

    Raises:
        SemAlignError: If a path is not a folder, or a result.json is damaged.
    """
    for folder in folders:
        if not folder.is_dir():
            raise SemAlignError(f"{folder} is not a folder. Name a sweep's --output-dir.")
    runs = {run.path.resolve(): run for folder in folders for run in Run.finished_below(folder)}
    for run in sorted(runs.values(), key=lambda run: run.path):
        path = run.path / RESULT
        try:
            if run.result is None or run.result.accuracy is None:
                logger.warning(f"Skipped {path}, which has no accuracy: the run was not evaluated on any images.")
            else:
                yield ReportedRun.from_result(path, run.result, _find_teacher(run.path, run.result))
        except (KeyError, TypeError, ValueError, ZeroDivisionError) as error:
            raise SemAlignError(f"{path} is damaged ({error!r}). Delete it, and run its command again.") from None


def target_name(targets: Sequence[str]) -> str:
    """Return one name for a run's target domains, such as "photo", "photo+sketch" or "no target"."""
    return "+".join(targets) or "no target"


def differing_keys(runs: Sequence[ReportedRun]) -> list[str]:
    """Return, in sorted order, the config keys that do not have the same value in all the runs."""
    keys = sorted({key for run in runs for key in run.settings})
    return [key for key in keys if len({run.settings.get(key) for run in runs}) > 1]


def describe_settings(run: ReportedRun, keys: Sequence[str]) -> str:
    """Return a run's values of some config keys, as in "OPTIM.LR 0.01, INPUT.SIZE as in the paper"."""
    return ", ".join(f"{short_key(key)} {run.settings.get(key, PAPER_VALUE)}" for key in keys)


def _find_teacher(folder: Path, result: Result) -> Mapping[str, Any] | None:
    """Return the teacher of a distilled student, or None for any other run.

    An older result does not name its teacher. Unless the student has been moved, it lies inside that fit's folder.
    """
    if result.trainer != _DISTILL:
        return None
    if "teacher" in result.extras:
        return result.extras["teacher"]
    folder = folder.resolve()
    parent = Run(folder.parent).result if folder.name == STUDENT[0] else None
    return parent.as_teacher() if parent and parent.trainer == FIT else None


def _describe_inputs(result: Result, teacher: Mapping[str, Any] | None) -> dict[str, str]:
    inputs = {}
    if teacher:
        model = f"random {teacher['backbone']}" if teacher["weights"] == "random" else teacher["weights"]
        overrides = [f"{short_key(key)} {value}" for key, value in sorted(_as_text(teacher["departures"]).items())]
        inputs["teacher"] = f"{model} with {' and '.join(overrides)}" if overrides else model
    if groups := result.groups:
        inputs["groups"] = f"{groups['count']:,} ({groups['sha256'][:6]})" if groups["count"] else "none"
    return inputs


def _reported_settings(result: Result) -> dict[str, str]:
    """Return the precision and the overrides ("departures" in result.json), without the uninformative ones."""
    settings = result.departures | {"TRAIN.PRECISION": result.precision}
    hidden = {"TRAINER.DISTILL.PROBABILITIES"}  # it follows from the split
    if settings.get("OPTIM.LR_SCHEDULER") == "cosine_steps":  # the other optimisers inherit this scheduler
        hidden |= {key for key in settings if key.endswith("_OPTIM.LR_SCHEDULER") and settings[key] == "cosine_steps"}
    if not result.text_encoder:  # a sweep gives a text encoder to every row, even to those that do not use one
        hidden.add("TRAINER.SEMALIGN.TEXT_ENCODER")
    return _as_text({key: value for key, value in settings.items() if key not in hidden})


def _as_text(settings: Settings) -> dict[str, str]:
    return {key: value if isinstance(value, str) else json.dumps(value) for key, value in settings.items()}
