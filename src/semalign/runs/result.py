"""result.json: the figures of a finished run, of `train` or of `fit`, and all that traces them to their inputs."""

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

_ALWAYS_WRITTEN = ("text_encoder", "balanced_accuracy", "predicts_only")  # as null, where they have no value


class SplitSummary(TypedDict):
    sha256: str
    origin: str
    labeled: int
    unlabeled: int


class GroupSummary(TypedDict):
    count: int
    sha256: str


@dataclass(frozen=True, kw_only=True)
class Result:
    """docs/formats.md describes each field. One that is None does not apply to the run, or is newer than it."""

    trainer: str
    label: str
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
    measure: Measure
    evaluated_on: str
    overlap_unknown: bool
    per_class_accuracy: dict[str, float]
    val_accuracy: float | None
    val_accuracy_by_source: dict[str, float] | None = None
    val_labels: int | None = None
    unscored_classes: list[str] | None = None
    predicts_only: str | None = None
    scored_copies: int | None = None
    scored_on: dict[str, Any] | None = None
    scored_images_sha256: str | None = None

    skipped: list[str]
    passed_over: int | None = None
    far_outside: list[str] | None = None
    copies: dict[str, int] | None = None

    backbone: str
    weights: str
    text_encoder: str | None = None
    method_files: dict[str, str] | None = None
    precision: str
    compiled: bool | None = None
    departures: Settings
    device: str
    versions: dict[str, str]
    steps: int | None = None
    seconds_per_step: float | None = None
    seconds: float | None = None

    extras: dict[str, Any] = field(default_factory=dict)  # what the method, or the fit, adds under keys of its own
    history: list[dict[str, Any]]

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> "Result":
        names = {each.name for each in fields(cls)} - {"extras"}
        extras = {key: value for key, value in content.items() if key not in {*names, "format"}}
        return cls(**{key: value for key, value in content.items() if key in names}, extras=extras)

    def as_teacher(self) -> dict[str, Any]:
        """What a student's result says of this fit. It is the same for every target and seed."""
        of_both = in_scope(SHARED_OPTIONS, Scope.DATA)  # the student's own departures have these
        departures = {key: value for key, value in self.departures.items() if key not in of_both}
        return {"backbone": self.backbone, "weights": self.weights, "departures": departures}

    def as_json(self) -> dict[str, Any]:
        content: dict[str, Any] = {"format": FORMATS["result"]}
        for each in fields(self):
            value = getattr(self, each.name)
            if each.name == "extras":
                content |= {key: extra for key, extra in value.items() if not hasattr(self, key) and key != "format"}
            elif value is not None or each.default is MISSING or each.name in _ALWAYS_WRITTEN:
                content[each.name] = value
        return content


def describe_task(cfg: Config, dataset: Dataset) -> dict[str, Any]:
    """The fields of a result that say what was learnt, and with which libraries."""
    request, split = DataRequest.from_config(cfg), dataset.split
    if request.num_labeled >= 0:
        labels = request.num_labeled + dataset.added_labels
    elif dataset.is_benchmark:
        labels = DEFAULT_LABELS_PER_CLASS * len(dataset.sources) * len(dataset.class_names)
    else:
        labels = len(split.labeled)
    packages = ("semalign", "torch", "timm", "numpy", "pillow")
    return {
        "trainer": cfg.method_name,
        "dataset": request.name,
        "sources": dataset.sources,
        "targets": dataset.targets,
        "classes": dataset.class_names,
        "num_labeled": labels,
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
    """The fields of a result that say which images were scored, and what became of those that were not used."""
    copies, images = dataset.duplicates, scorable(dataset, cfg["TEST.SPLIT"])
    # A run that was begun in format 1 goes by its root, as the finished ones beside it do.
    is_named = dataset.content and cfg.first_format > 1
    return {
        "folder": {"name": dataset.image_dir.resolve().name, "sha256": dataset.content} if is_named else None,
        "groups": _groups_of(dataset) if dataset.content and cfg.first_format > 2 else None,
        "measure": images.measure,
        "evaluated_on": images.name,
        "overlap_unknown": images.overlap_unknown,
        "scored_on": scored_on(dataset, cfg["TEST.SPLIT"]),
        "scored_images_sha256": json_digest(image_contents(images.reported, dataset)),
        "skipped": [item.path for item in dataset.skipped],
        "passed_over": len(dataset.non_images),
        "far_outside": out_of_range,
        "copies": {
            "of_target": len(copies.of_target),
            "of_held_out": len(copies.of_held_out),
            "two_labels": len(copies.two_labels),
            "not_scored": len(images.not_scored),
        },
    }


def _groups_of(dataset: Dataset) -> GroupSummary:
    """Which images belong together, whatever the groups are called and whichever setting or column gave them."""
    members = defaultdict(list)
    for path, group in dataset.identities.groups.items():
        members[group].append(dataset.digests[path])
    return GroupSummary(count=len(members), sha256=json_digest(sorted(map(sorted, members.values()))))
