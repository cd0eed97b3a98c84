"""What `fit` achieves on a labeled folder, with each domain as the target in turn. docs/fit.md has the protocol.

How long `semalign fit` takes as a command: with nothing cached, and with everything. It needs a POSIX system.
"""

import itertools
import os
import random
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from semalign.data.dataset import NO_LABEL, Item
from semalign.data.registry import read_dataset
from semalign.data.splits import draw_split
from semalign.errors import SemAlignError
from semalign.fitting.active_learning import select_for_labeling
from semalign.fitting.calibration import calibrate, calibration_scale
from semalign.fitting.config import fit_config
from semalign.fitting.ensemble import fit_ensemble
from semalign.fitting.feature_set import FeatureSet
from semalign.fitting.features import build_feature_extractor, feature_precision
from semalign.fitting.heads import AffineHead, linear_probe_head
from semalign.fitting.label_errors import find_label_errors
from semalign.fitting.zero_shot import embed_class_names
from semalign.models.ood import DomainShiftDetector, OODDetector

Figures = Iterator[tuple[str, float]]  # a row of the table, and one trial's percentage

_FEW, _MORE = 1, 5  # labels for each class and source
_ROUNDS_OF_SUGGESTIONS = 3
_PLANTED, _LOOKED_AT = 0.05, 0.1  # shares of the labels
_AS_IT_IS = {"DATASET.VAL_PERCENT": 0, "DATASET.VAL_EVERY_CLASS": False, "DATASET.SEPARATE_COPIES": False}

_CLASSES, _DOMAINS, _LABELED_EVERY = 10, 4, 10
_WIDTH = 768  # SigLIP's


class Cut:
    """Some images of each of a folder's domains, with their features and true labels."""

    def __init__(self, root: Path, size: int, backbone: str) -> None:
        cfg = fit_config(
            {"DATASET.NAME": "SSDGFolder", "DATASET.ROOT": root, "MODEL.BACKBONE.NAME": backbone}, _AS_IT_IS
        )
        self.dataset = dataset = read_dataset(cfg)
        self.items: list[Item] = []
        for domain in dataset.sources:
            items = sorted(item for item in dataset.split.labeled if item.domain == domain)
            random.Random(0).shuffle(items)
            self.items += items[:size]
        self.text = embed_class_names(cfg, dataset.class_names, [])
        self.images = FeatureSet.of(dataset, self.items, [], build_feature_extractor(cfg, ()).of(dataset, self.items))

    def task(self, target: str, per_class: int, seed: int) -> "Task":
        pool = [item for item in self.items if item.domain != target]
        labeled = set(draw_split(pool, self.dataset.class_names, per_class, seed, allow_short=True).labeled)
        is_source = torch.tensor([item.domain != target for item in self.items])
        truth, is_labeled = self.images[is_source], torch.tensor([item in labeled for item in pool])
        sources = replace(truth, labels=torch.where(is_labeled, truth.labels, NO_LABEL))
        return Task(sources, truth, self.images[~is_source], self.text)


@dataclass(frozen=True)
class Task:
    sources: FeatureSet
    truth: FeatureSet  # the same, with every label
    target: FeatureSet
    text: Tensor | None

    def fitted(self) -> tuple[AffineHead, OODDetector]:
        ensemble = fit_ensemble(self.sources, self.text)
        return calibrate(ensemble, self.sources, calibration_scale(ensemble))

    def accuracy(self, head: AffineHead) -> float:
        return _share(head(self.target.features).argmax(1) == self.target.labels)


def measure_accuracy(cut: Cut, others: Sequence[Cut], seeds: Sequence[int]) -> dict[str, float]:
    """Each row's mean over the targets and seeds. The `others` have none of this cut's classes."""
    rows = defaultdict(list)
    for target, seed in itertools.product(cut.dataset.sources, seeds):
        few, more = (cut.task(target, per_class, seed) for per_class in (_FEW, _MORE))
        trials = [
            *(_accuracies(task, budget) for task, budget in [(few, f"{_FEW} label"), (more, f"{_MORE} labels")]),
            _suggested(few, 2 * int(more.sources.is_labeled.sum()) // 3),
            _audited(more.truth, seed),
            _doubted(more, others),
            _new_classes(more, seed),
        ]
        for row, figure in itertools.chain(*trials):
            rows[row].append(figure)
    return {row: statistics.fmean(figures) for row, figures in rows.items()}


def _share(flags: Tensor) -> float:
    return 100 * float(flags.double().mean())


def _accuracies(task: Task, budget: str) -> Figures:
    labeled = task.sources[task.sources.is_labeled]
    yield f"{budget}: the probe", task.accuracy(linear_probe_head(labeled.features, labeled.labels, labeled.classes))
    yield f"{budget}: fit without names", task.accuracy(replace(task, text=None).fitted()[0])
    if task.text is not None:
        yield f"{budget}: fit", task.accuracy(task.fitted()[0])
        yield "No labels: the names alone", task.accuracy(AffineHead(task.text, torch.zeros(len(task.text))))


def _suggested(task: Task, labels_in_all: int) -> Figures:
    for title, text in {"fit without names": None, **({} if task.text is None else {"fit": task.text})}.items():
        growing = replace(task, sources=replace(task.sources, labels=task.sources.labels.clone()), text=text)
        for rounds_left in range(_ROUNDS_OF_SUGGESTIONS, 0, -1):
            count = (labels_in_all - int(growing.sources.is_labeled.sum())) // rounds_left
            rows = select_for_labeling(growing.sources, growing.fitted()[0](growing.sources.features), count)
            growing.sources.labels[rows] = task.truth.labels[rows]
        yield f"Two thirds as many, suggested: {title}", task.accuracy(growing.fitted()[0])


def _audited(truth: FeatureSet, seed: int) -> Figures:
    rng, labels = torch.Generator().manual_seed(seed), truth.labels.clone()
    planted = torch.randperm(len(truth), generator=rng)[: max(1, round(_PLANTED * len(truth)))]
    labels[planted] = (labels[planted] + torch.randint(1, truth.classes, planted.shape, generator=rng)) % truth.classes
    first = [each.row for each in find_label_errors(replace(truth, labels=labels))[: round(_LOOKED_AT * len(truth))]]
    yield "Planted labels in an audit's first tenth", _share(torch.isin(planted, torch.tensor(first)))


def _doubted(task: Task, others: Sequence[Cut]) -> Figures:
    (head, doubt), features = task.fitted(), task.target.features
    logits, shift = head(features), DomainShiftDetector(doubt)
    is_unsure, is_right = doubt.is_unsure(features, logits), logits.argmax(1) == task.target.labels
    shift.add(features, logits)
    yield "Mean probability of the prediction", 100 * float(logits.softmax(1).amax(1).mean())
    yield "Targets said to have shifted", 100 * shift.has_shifted
    subsets = {
        "Right among the sure": is_right[~is_unsure],
        "Right among the unsure": is_right[is_unsure],
        "Unsure among the right": is_unsure[is_right],
    }
    yield from ((row, _share(flags)) for row, flags in subsets.items() if len(flags))
    for other in others:
        yield "Unsure of another dataset", _share(doubt.is_unsure(other.images.features, head(other.images.features)))


def _new_classes(task: Task, seed: int) -> Figures:
    """Every third class is kept from the fit."""
    is_known = (torch.arange(task.sources.classes) + seed) % 3 > 0
    sources, numbers = task.sources[is_known[task.truth.labels]], is_known.cumsum(0) - 1
    labels = torch.where(sources.is_labeled, numbers[sources.labels], NO_LABEL)
    sources = replace(sources, labels=labels, classes=int(is_known.sum()))
    head, doubt = replace(task, sources=sources, text=None if task.text is None else task.text[is_known]).fitted()
    strangers = torch.cat([part.features[~is_known[part.labels]] for part in (task.truth, task.target)])
    yield "Unsure of classes that were kept out", _share(doubt.is_unsure(strangers, head(strangers)))


def time_cold_fit(images: Sequence[Path], root: Path, backbone: str, scratch: Path) -> tuple[float, float]:
    """The seconds of the command on links to these images of the root, and of their forward passes alone."""
    for image in images:
        (link := scratch / "images" / image).parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(root.absolute() / image)
    features = build_feature_extractor(fit_config({"MODEL.BACKBONE.NAME": backbone}), ())
    pixels = np.stack([features.preprocessing.pixels_of(root / image)[0] for image in images])
    precision, size, started = feature_precision(features.device, "auto"), features.batch_size, time.monotonic()
    for start in range(0, len(pixels), size):
        features.forward(pixels[start : start + size], precision)
    bare = time.monotonic() - started
    return _timed_fit(scratch, backbone)[0], bare


def time_warm_fit(count: int, scratch: Path) -> tuple[float, float]:
    """The seconds and the peak GB on so many distinct images, which a tiny backbone of SigLIP's width has cached."""
    import transformers  # seconds to import

    shape = {"hidden_size": _WIDTH, "intermediate_size": 8, "num_hidden_layers": 1, "image_size": 8, "patch_size": 8}
    torch.manual_seed(0)
    transformers.ViTModel(transformers.ViTConfig(**shape)).save_pretrained(scratch / "backbone")
    (scratch / "backbone/preprocessor_config.json").write_text('{"size": 8}')
    rng = np.random.default_rng(0)
    classes, domains = (rng.integers(0, 80, (number, 8, 8, 3), np.uint8) for number in (_CLASSES, _DOMAINS))
    for number in range(count):
        label, domain = rng.integers(_CLASSES), rng.integers(_DOMAINS)
        folder = scratch / f"images/domain_{domain}" / ("unlabeled" if number % _LABELED_EVERY else f"class_{label}")
        folder.mkdir(parents=True, exist_ok=True)
        pixels = classes[label] + domains[domain] + rng.integers(0, 80, (8, 8, 3), np.uint8)
        Image.fromarray(pixels).save(folder / f"{number}.png")
    _timed_fit(scratch, str(scratch / "backbone"))
    return _timed_fit(scratch, str(scratch / "backbone"))


def _timed_fit(scratch: Path, backbone: str) -> tuple[float, float]:
    flags = [str(scratch / "images"), "--output-dir", str(scratch / "run"), "--backbone", backbone]
    environment, started = os.environ | {"SEMALIGN_CACHE": str(scratch / "cache")}, time.monotonic()
    with subprocess.Popen(
        [sys.executable, "-m", "semalign.tools", "fit", *flags], env=environment, stdout=subprocess.DEVNULL
    ) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SemAlignError("The fit that was to be timed has failed, as it says above.")
    return time.monotonic() - started, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
