"""result.json: the metrics of a finished `train` or `fit`, and the data and settings that produced them."""

import platform
from collections import defaultdict
from dataclasses import MISSING, dataclass, field, fields
from importlib.metadata import version
from typing import Any, TypedDict

from semalign.config.config import Config, Settings
from semalign.config.keys import SHARED_OPTIONS
from semalign.config.option import Scope, in_scope
from semalign.data.benchmarks import DEFAULT_LABELS_PER_CLASS
from semalign.data.dataset import Dataset
from semalign.data.leakage import Measure, image_contents, scorable, scored_on
from semalign.data.request import DataRequest
from semalign.utils.files import FORMATS, json_digest

# Optional fields that are written as null when they are None. The other optional fields are then left out.
_ALWAYS_WRITTEN = ("text_encoder", "balanced_accuracy", "predicts_only")


class SplitSummary(TypedDict):
    """A run's split: a digest of its labeled paths, whether it was "found" or "generated", and its image counts."""

    sha256: str
    origin: str
    labeled: int
    unlabeled: int


class GroupSummary(TypedDict):
    """A dataset's groups, such as patients: their number, and a digest of which images each holds."""

    count: int
    sha256: str


@dataclass(frozen=True, kw_only=True)
class Result:
    """The result of a finished run. The field names are the keys of result.json, which docs/formats.md describes.

    Accuracies are in percent. A field is None if it does not apply to the run, or if an older release wrote the result.
    """

    trainer: str
    label: str  # the name of the run's row in reports
    engine: str

    dataset: str
    sources: list[str]
    targets: list[str]
    classes: list[str]
    num_labeled: int
    added_labels: int
    all_labels: bool
    seed: int
    split_seed: int | None = None
    split: SplitSummary
    folder: dict[str, str] | None = None
    groups: GroupSummary | None = None

    accuracy: float | None
    balanced_accuracy: float | None = None
    measure: Measure  # which kind of images the accuracy is on
    evaluated_on: str  # the same in words
    overlap_unknown: bool  # whether the initial weights may have been trained on those images
    per_class_accuracy: dict[str, float]
    val_accuracy: float | None
    val_accuracy_by_source: dict[str, float] | None = None
    val_labels: int | None = None
    unscored_classes: list[str] | None = None  # classes without an evaluation image
    predicts_only: str | None = None  # the predicted class, if it is the same for every image
    scored_copies: int | None = None  # evaluation images that are duplicates of training images
    scored_on: dict[str, Any] | None = None  # the number of evaluation images, and a digest of what the metrics need
    scored_images_sha256: str | None = None

    skipped: list[str]  # unreadable images
    passed_over: int | None = None  # the number of files that are not images
    far_outside: list[str] | None = None  # images whose pixel values are far outside INPUT.VALUE_RANGE
    copies: dict[str, int] | None = None  # the number of duplicate images of each kind

    backbone: str
    weights: str
    text_encoder: str | None = None
    method_files: dict[str, str] | None = None
    precision: str
    compiled: bool | None = None
    departures: Settings  # the overrides: settings that differ from the protocol's defaults
    device: str
    versions: dict[str, str]
    steps: int | None = None
    seconds_per_step: float | None = None
    seconds: float | None = None

    extras: dict[str, Any] = field(default_factory=dict)  # further keys of result.json, from the method or the fit
    history: list[dict[str, Any]]

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> "Result":
        """Build a result from the content of result.json. Keys that are not fields go into `extras`."""
        names = {each.name for each in fields(cls)} - {"extras"}
        extras = {key: value for key, value in content.items() if key not in {*names, "format"}}
        return cls(**{key: value for key, value in content.items() if key in names}, extras=extras)

    def as_teacher(self) -> dict[str, Any]:
        """Describe this fit for the result of a student distilled from it, alike for every target and seed."""
        data_keys = in_scope(SHARED_OPTIONS, Scope.DATA)  # The student's own overrides list these.
        overrides = {key: value for key, value in self.departures.items() if key not in data_keys}
        return {"backbone": self.backbone, "weights": self.weights, "departures": overrides}

    def as_json(self) -> dict[str, Any]:
        """Return the content of result.json, with the keys of `extras` at the top level."""
        content: dict[str, Any] = {"format": FORMATS["result"]}
        for each in fields(self):
            value = getattr(self, each.name)
            if each.name == "extras":
                content |= {key: extra for key, extra in value.items() if not hasattr(self, key) and key != "format"}
            elif value is not None or each.default is MISSING or each.name in _ALWAYS_WRITTEN:
                content[each.name] = value
        return content


def describe_task(cfg: Config, dataset: Dataset) -> dict[str, Any]:
    """Return the `Result` fields for the method, the dataset, the split, the seeds and the library versions."""
    request = DataRequest.from_config(cfg)
    split = dataset.split
    if request.num_labeled >= 0:
        num_labeled = request.num_labeled + dataset.added_labels
    elif dataset.is_benchmark:
        num_labeled = DEFAULT_LABELS_PER_CLASS * len(dataset.sources) * len(dataset.class_names)
    else:
        num_labeled = len(split.labeled)
    packages = ("semalign", "torch", "timm", "numpy", "pillow")
    return {
        "trainer": cfg.method_name,
        "dataset": request.name,
        "sources": dataset.sources,
        "targets": dataset.targets,
        "classes": dataset.class_names,
        "num_labeled": num_labeled,
        "added_labels": dataset.added_labels,
        "all_labels": request.num_labeled < 0 and not dataset.is_benchmark,
        "seed": cfg["SEED"],
        "split_seed": request.seed,
        "split": SplitSummary(
            sha256=split.digest, origin=split.origin, labeled=len(split.labeled), unlabeled=len(split.unlabeled)
        ),
        "versions": {"python": platform.python_version()} | {name: version(name) for name in packages},
    }


def describe_images(cfg: Config, dataset: Dataset, out_of_range: list[str]) -> dict[str, Any]:
    """Return the `Result` fields that say which images were evaluated on, and which were left out and why.

    Args:
        cfg: The run's config.
        dataset: The run's dataset.
        out_of_range: The paths of the images whose pixel values are far outside INPUT.VALUE_RANGE.
    """
    duplicates = dataset.duplicates
    images = scorable(dataset, cfg["TEST.SPLIT"])
    # Reports identify the folder of a run that was started in format 1 by its root, like the runs that finished then.
    has_digest = dataset.content and cfg.first_format > 1
    return {
        "folder": {"name": dataset.image_dir.resolve().name, "sha256": dataset.content} if has_digest else None,
        "groups": _summarize_groups(dataset) if dataset.content and cfg.first_format > 2 else None,
        "measure": images.measure,
        "evaluated_on": images.name,
        "overlap_unknown": images.overlap_unknown,
        "scored_on": scored_on(dataset, cfg["TEST.SPLIT"]),
        "scored_images_sha256": json_digest(image_contents(images.reported, dataset)),
        "skipped": [item.path for item in dataset.skipped],
        "passed_over": len(dataset.non_images),
        "far_outside": out_of_range,
        "copies": {
            "of_target": len(duplicates.of_target),
            "of_held_out": len(duplicates.of_held_out),
            "two_labels": len(duplicates.conflicting_labels),
            "not_scored": len(images.not_scored),
        },
    }


def _summarize_groups(dataset: Dataset) -> GroupSummary:
    """Count the groups and hash their members. Neither the groups' names nor where they came from affects the hash."""
    members = defaultdict(list)
    for path, group in dataset.identities.groups.items():
        members[group].append(dataset.digests[path])
    return GroupSummary(count=len(members), sha256=json_digest(sorted(map(sorted, members.values()))))
