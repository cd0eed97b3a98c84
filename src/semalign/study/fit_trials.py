"""What `fit` achieves on a labeled folder, with each domain as the target in turn. docs/fit.md has the protocol."""

import itertools
import random
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from semalign.data.dataset import NO_LABEL, Item
from semalign.data.readers import read_dataset
from semalign.data.splits import draw_split
from semalign.fitting import audit, trust
from semalign.fitting.config import fit_config
from semalign.fitting.features import features_for
from semalign.fitting.heads import Head, probe_head
from semalign.fitting.learning import learn
from semalign.fitting.names import embedded_names
from semalign.fitting.sources import Sources
from semalign.fitting.suggestions import most_worth_labeling
from semalign.inference.shift import Shift
from semalign.models.doubt import Doubt

Figures = Iterator[tuple[str, float]]  # a row of the table, and one trial's percentage

_FEW, _MORE = 1, 5  # labels for each class and source
_ROUNDS_OF_SUGGESTIONS = 3
_PLANTED, _LOOKED_AT = 0.05, 0.1  # shares of the labels
_AS_IT_IS = {"DATASET.VAL_PERCENT": 0, "DATASET.VAL_EVERY_CLASS": False, "DATASET.SEPARATE_COPIES": False}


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
        self.text = embedded_names(cfg, dataset.class_names, [])
        self.images = Sources.of(dataset, self.items, [], features_for(cfg, ()).of(dataset, self.items))

    def task(self, target: str, per_class: int, seed: int) -> "Task":
        pool = [item for item in self.items if item.domain != target]
        labeled = set(draw_split(pool, self.dataset.class_names, per_class, seed, allow_short=True).labeled)
        is_source = torch.tensor([item.domain != target for item in self.items])
        truth, is_labeled = self.images[is_source], torch.tensor([item in labeled for item in pool])
        sources = replace(truth, labels=torch.where(is_labeled, truth.labels, NO_LABEL))
        return Task(sources, truth, self.images[~is_source], self.text)


@dataclass(frozen=True)
class Task:
    sources: Sources
    truth: Sources  # the same, with every label
    target: Sources
    text: Tensor | None

    def fitted(self) -> tuple[Head, Doubt]:
        learnt = learn(self.sources, self.text)
        return trust.calibrated(learnt, self.sources, trust.scale_for(learnt))

    def accuracy(self, head: Head) -> float:
        return _share(head(self.target.features).argmax(1) == self.target.labels)


def measure(cut: Cut, others: Sequence[Cut], seeds: Sequence[int]) -> dict[str, float]:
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
    yield f"{budget}: the probe", task.accuracy(probe_head(labeled.features, labeled.labels, labeled.classes))
    yield f"{budget}: fit without names", task.accuracy(replace(task, text=None).fitted()[0])
    if task.text is not None:
        yield f"{budget}: fit", task.accuracy(task.fitted()[0])
        yield "No labels: the names alone", task.accuracy(Head(task.text, torch.zeros(len(task.text))))


def _suggested(task: Task, labels_in_all: int) -> Figures:
    for title, text in {"fit without names": None, **({} if task.text is None else {"fit": task.text})}.items():
        growing = replace(task, sources=replace(task.sources, labels=task.sources.labels.clone()), text=text)
        for rounds_left in range(_ROUNDS_OF_SUGGESTIONS, 0, -1):
            count = (labels_in_all - int(growing.sources.is_labeled.sum())) // rounds_left
            rows = most_worth_labeling(growing.sources, growing.fitted()[0](growing.sources.features), count)
            growing.sources.labels[rows] = task.truth.labels[rows]
        yield f"Two thirds as many, suggested: {title}", task.accuracy(growing.fitted()[0])


def _audited(truth: Sources, seed: int) -> Figures:
    rng, labels = torch.Generator().manual_seed(seed), truth.labels.clone()
    planted = torch.randperm(len(truth), generator=rng)[: max(1, round(_PLANTED * len(truth)))]
    labels[planted] = (labels[planted] + torch.randint(1, truth.classes, planted.shape, generator=rng)) % truth.classes
    first = [each.row for each in audit.wrong_labels(replace(truth, labels=labels))[: round(_LOOKED_AT * len(truth))]]
    yield "Planted labels in an audit's first tenth", _share(torch.isin(planted, torch.tensor(first)))


def _doubted(task: Task, others: Sequence[Cut]) -> Figures:
    (head, doubt), features = task.fitted(), task.target.features
    logits, shift = head(features), Shift(doubt)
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
