"""The measurements of `semalign benchmark_fit`. docs/fit.md has the protocol and the results.

`measure_accuracy` scores the fit, active learning, the search for label errors and the OOD detector on a labeled
folder, with each domain as the target in turn. `time_cold_fit` and `time_warm_fit` time the command, and need a POSIX
system.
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

Metrics = Iterator[tuple[str, float]]  # the title of a row of the table, and its percentage for one target and seed

# The two label budgets, for each class in each source.
_FEW_LABELS = 1
_MORE_LABELS = 5
_ACTIVE_LEARNING_ROUNDS = 3
_LABEL_ERROR_FRACTION = 0.05  # of the labels are made wrong
_REVIEWED_FRACTION = 0.1  # of the labels are checked, in the audit's order
_USE_EVERY_IMAGE = {"DATASET.VAL_PERCENT": 0, "DATASET.VAL_EVERY_CLASS": False, "DATASET.SEPARATE_COPIES": False}

# The synthetic images and backbone of `time_warm_fit`.
_NUM_CLASSES = 10
_NUM_DOMAINS = 4
_IMAGES_PER_LABEL = 10
_SIGLIP_WIDTH = 768


class Subset:
    """A fixed random sample of a labeled folder, with the images' features and true labels.

    Args:
        root: A folder of <domain>/<class>/<image>.
        images_per_domain: The most images to take from each domain.
        backbone: The name of the frozen backbone.
    """

    def __init__(self, root: Path, images_per_domain: int, backbone: str) -> None:
        cfg = fit_config(
            {"DATASET.NAME": "SSDGFolder", "DATASET.ROOT": root, "MODEL.BACKBONE.NAME": backbone}, _USE_EVERY_IMAGE
        )
        self.dataset = dataset = read_dataset(cfg)
        self.items: list[Item] = []
        for domain in dataset.sources:
            items = sorted(item for item in dataset.split.labeled if item.domain == domain)
            random.Random(0).shuffle(items)
            self.items += items[:images_per_domain]
        self.text_embeddings = embed_class_names(cfg, dataset.class_names, [])
        features = build_feature_extractor(cfg, ()).extract(dataset, self.items)
        self.images = FeatureSet.from_items(dataset, self.items, [], features)

    def task(self, target: str, labels_per_class: int, seed: int) -> "Task":
        """Make `target` the unseen domain, and hide all but `labels_per_class` labels of each class in each source."""
        pool = [item for item in self.items if item.domain != target]
        labeled = set(draw_split(pool, self.dataset.class_names, labels_per_class, seed, allow_short=True).labeled)
        is_labeled = torch.tensor([item in labeled for item in pool])
        is_source = torch.tensor([item.domain != target for item in self.items])
        ground_truth = self.images[is_source]
        sources = replace(ground_truth, labels=torch.where(is_labeled, ground_truth.labels, NO_LABEL))
        return Task(sources, ground_truth, self.images[~is_source], self.text_embeddings)


@dataclass(frozen=True)
class Task:
    """One leave-one-domain-out problem: partly labeled source images, and a target domain to score on."""

    sources: FeatureSet
    ground_truth: FeatureSet  # the source images with all their labels
    target: FeatureSet
    text_embeddings: Tensor | None

    def fit(self) -> tuple[AffineHead, OODDetector]:
        """Fit and calibrate the ensemble on the sources, as `semalign fit` does."""
        ensemble = fit_ensemble(self.sources, self.text_embeddings)
        return calibrate(ensemble, self.sources, calibration_scale(ensemble))

    def accuracy(self, head: AffineHead) -> float:
        """Return a head's accuracy on the target, in percent."""
        return _percent_true(head(self.target.features).argmax(1) == self.target.labels)


def measure_accuracy(subset: Subset, others: Sequence[Subset], seeds: Sequence[int]) -> dict[str, float]:
    """Measure one dataset's column of the table.

    Args:
        subset: The dataset to measure on.
        others: Datasets that have none of its classes, to serve as OOD (out-of-distribution) images.
        seeds: Each one draws other labels.

    Returns:
        Each row's percentage by its title, averaged over the target domains and the seeds.
    """
    values_by_row = defaultdict(list)
    for target, seed in itertools.product(subset.dataset.sources, seeds):
        few_labels = subset.task(target, _FEW_LABELS, seed)
        more_labels = subset.task(target, _MORE_LABELS, seed)
        metrics = itertools.chain(
            _accuracy_metrics(few_labels, f"{_FEW_LABELS} label"),
            _accuracy_metrics(more_labels, f"{_MORE_LABELS} labels"),
            _active_learning_metrics(few_labels, total_labels=2 * int(more_labels.sources.is_labeled.sum()) // 3),
            _label_error_metrics(more_labels.ground_truth, seed),
            _uncertainty_metrics(more_labels, others),
            _unseen_class_metrics(more_labels, seed),
        )
        for row, value in metrics:
            values_by_row[row].append(value)
    return {row: statistics.fmean(values) for row, values in values_by_row.items()}


def time_cold_fit(images: Sequence[Path], root: Path, backbone: str, scratch: Path) -> tuple[float, float]:
    """Time `semalign fit` with nothing cached.

    Args:
        images: The images to fit on, relative to `root`.
        root: The folder that holds them.
        backbone: The name of the frozen backbone.
        scratch: An empty folder, for links to the images, the cache and the run.

    Returns:
        The seconds that the command took, and the seconds of the backbone's forward passes alone.
    """
    for image in images:
        link = scratch / "images" / image
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(root.absolute() / image)
    extractor = build_feature_extractor(fit_config({"MODEL.BACKBONE.NAME": backbone}), ())
    pixels = np.stack([extractor.preprocessing.load_pixels(root / image)[0] for image in images])
    precision = feature_precision(extractor.device, "auto")
    started = time.monotonic()
    for start in range(0, len(pixels), extractor.batch_size):
        extractor.forward(pixels[start : start + extractor.batch_size], precision)
    forward_seconds = time.monotonic() - started
    command_seconds, _ = _time_fit_command(scratch, backbone)
    return command_seconds, forward_seconds


def time_warm_fit(num_images: int, scratch: Path) -> tuple[float, float]:
    """Time `semalign fit` with every feature cached, on synthetic images and a tiny backbone of SigLIP's width.

    Args:
        num_images: How many distinct images to generate. A tenth of them are labeled.
        scratch: An empty folder, for the images, the backbone, the cache and the run.

    Returns:
        The seconds that the command took, and its peak memory in GB.
    """
    import transformers  # takes seconds to import

    config = transformers.ViTConfig(
        hidden_size=_SIGLIP_WIDTH, intermediate_size=8, num_hidden_layers=1, image_size=8, patch_size=8
    )
    torch.manual_seed(0)
    transformers.ViTModel(config).save_pretrained(scratch / "backbone")
    (scratch / "backbone/preprocessor_config.json").write_text('{"size": 8}')
    rng = np.random.default_rng(0)
    class_patterns = rng.integers(0, 80, (_NUM_CLASSES, 8, 8, 3), np.uint8)
    domain_patterns = rng.integers(0, 80, (_NUM_DOMAINS, 8, 8, 3), np.uint8)
    for index in range(num_images):
        label, domain = rng.integers(_NUM_CLASSES), rng.integers(_NUM_DOMAINS)
        folder = scratch / f"images/domain_{domain}" / ("unlabeled" if index % _IMAGES_PER_LABEL else f"class_{label}")
        folder.mkdir(parents=True, exist_ok=True)
        pixels = class_patterns[label] + domain_patterns[domain] + rng.integers(0, 80, (8, 8, 3), np.uint8)
        Image.fromarray(pixels).save(folder / f"{index}.png")
    _time_fit_command(scratch, str(scratch / "backbone"))  # fills the cache
    return _time_fit_command(scratch, str(scratch / "backbone"))


def _percent_true(mask: Tensor) -> float:
    return 100 * float(mask.double().mean())


def _accuracy_metrics(task: Task, budget: str) -> Metrics:
    labeled = task.sources[task.sources.is_labeled]
    probe = linear_probe_head(labeled.features, labeled.labels, labeled.num_classes)
    yield f"{budget}: linear probe", task.accuracy(probe)
    yield f"{budget}: fit without class names", task.accuracy(replace(task, text_embeddings=None).fit()[0])
    if task.text_embeddings is not None:
        yield f"{budget}: fit", task.accuracy(task.fit()[0])
        zero_shot = AffineHead(task.text_embeddings, torch.zeros(len(task.text_embeddings)))
        yield "No labels: zero-shot", task.accuracy(zero_shot)


def _active_learning_metrics(task: Task, total_labels: int) -> Metrics:
    """Label the suggested images in a few rounds, up to `total_labels`, and score the final fit."""
    variants: dict[str, Tensor | None] = {"fit without class names": None}
    if task.text_embeddings is not None:
        variants["fit"] = task.text_embeddings
    for title, text_embeddings in variants.items():
        sources = replace(task.sources, labels=task.sources.labels.clone())  # gains labels in place
        variant = replace(task, sources=sources, text_embeddings=text_embeddings)
        for rounds_left in range(_ACTIVE_LEARNING_ROUNDS, 0, -1):
            count = (total_labels - int(sources.is_labeled.sum())) // rounds_left
            head, _ = variant.fit()
            rows = select_for_labeling(sources, head(sources.features), count)
            sources.labels[rows] = task.ground_truth.labels[rows]
        yield f"Active learning, 2/3 as many labels: {title}", variant.accuracy(variant.fit()[0])


def _label_error_metrics(ground_truth: FeatureSet, seed: int) -> Metrics:
    """Make some labels wrong, and measure how many of them the audit ranks near the top."""
    rng = torch.Generator().manual_seed(seed)
    num_images, num_classes = len(ground_truth), ground_truth.num_classes
    injected = torch.randperm(num_images, generator=rng)[: max(1, round(_LABEL_ERROR_FRACTION * num_images))]
    labels = ground_truth.labels.clone()
    labels[injected] = (labels[injected] + torch.randint(1, num_classes, injected.shape, generator=rng)) % num_classes
    reviewed = find_label_errors(replace(ground_truth, labels=labels))[: round(_REVIEWED_FRACTION * num_images)]
    is_found = torch.isin(injected, torch.tensor([error.row for error in reviewed]))
    yield "Recall of injected label errors in the top 10%", _percent_true(is_found)


def _uncertainty_metrics(task: Task, others: Sequence[Subset]) -> Metrics:
    """Measure the confidence, the detection of domain shift and the `unsure` flag, on the target and other datasets."""
    head, detector = task.fit()
    features = task.target.features
    logits = head(features)
    yield "Mean confidence", 100 * float(logits.softmax(1).amax(1).mean())

    shift_detector = DomainShiftDetector(detector)
    shift_detector.add(features, logits)
    yield "Target domains flagged as shifted", 100 * shift_detector.has_shifted

    is_unsure = detector.is_unsure(features, logits)
    is_correct = logits.argmax(1) == task.target.labels
    masks = {
        "Accuracy when not flagged unsure": is_correct[~is_unsure],
        "Accuracy when flagged unsure": is_correct[is_unsure],
        "Correct predictions flagged unsure": is_unsure[is_correct],
    }
    yield from ((row, _percent_true(mask)) for row, mask in masks.items() if len(mask))
    for other in others:
        is_flagged = detector.is_unsure(other.images.features, head(other.images.features))
        yield "OOD images flagged unsure: other datasets", _percent_true(is_flagged)


def _unseen_class_metrics(task: Task, seed: int) -> Metrics:
    """Fit without every third class, and measure how many images of those classes are flagged as unsure."""
    is_known = (torch.arange(task.sources.num_classes) + seed) % 3 > 0
    index_among_known = is_known.cumsum(0) - 1
    sources = task.sources[is_known[task.ground_truth.labels]]
    labels = torch.where(sources.is_labeled, index_among_known[sources.labels], NO_LABEL)
    sources = replace(sources, labels=labels, num_classes=int(is_known.sum()))
    text_embeddings = None if task.text_embeddings is None else task.text_embeddings[is_known]
    head, detector = replace(task, sources=sources, text_embeddings=text_embeddings).fit()
    unseen = torch.cat([images.features[~is_known[images.labels]] for images in (task.ground_truth, task.target)])
    yield "OOD images flagged unsure: unseen classes", _percent_true(detector.is_unsure(unseen, head(unseen)))


def _time_fit_command(scratch: Path, backbone: str) -> tuple[float, float]:
    """Run `semalign fit` on scratch/images in a new process, and return its seconds and its peak memory in GB."""
    flags = [str(scratch / "images"), "--output-dir", str(scratch / "run"), "--backbone", backbone]
    environment = os.environ | {"SEMALIGN_CACHE": str(scratch / "cache")}
    started = time.monotonic()
    with subprocess.Popen(
        [sys.executable, "-m", "semalign.tools", "fit", *flags], env=environment, stdout=subprocess.DEVNULL
    ) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SemAlignError("The `semalign fit` command that was being timed failed. Its error is above.")
    peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)  # macOS counts bytes, and Linux KiB
    return time.monotonic() - started, peak_bytes / 1e9
