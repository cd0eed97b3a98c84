"""A fit's folder, opened with the features of its source images. Those of the target are never read."""

from dataclasses import replace
from pathlib import Path

import torch

from semalign.config.config import Config
from semalign.config.keys import SHARED_OPTIONS
from semalign.data.benchmarks import BENCHMARKS
from semalign.data.dataset import Dataset, Item
from semalign.data.digests import file_digests
from semalign.data.identities import identify
from semalign.data.request import DataRequest
from semalign.data.store import Storage
from semalign.devices import choose_device
from semalign.errors import SemAlignError, some
from semalign.fitting.features import Features, quickest_precision
from semalign.fitting.sources import Sources
from semalign.inference.checkpoint import load_classifier
from semalign.log import logger
from semalign.runs.identity import SOURCES
from semalign.runs.run import Run


class StoredFit:
    """`items` are the rows of `sources` and `logits`. Held-out images count as labeled, unless the fit hides labels."""

    def __init__(self, path: Path, root: str = "") -> None:
        self.run = run = Run(path, [{"DATASET.ROOT": root}])
        if not run.is_a_fit:
            trainer = run.record.identity["TRAINER.NAME"]
            raise SemAlignError(f"{path} holds a run of {trainer}. Run `semalign fit` on its images.")
        settings = run.settings
        device = choose_device(settings["USE_CUDA"])
        self.classifier = classifier = load_classifier(run.path).to(device)
        self.dataset = dataset = _sources_now(run)
        storage = Storage(device, settings["DATASET.CACHE"], settings["DATALOADER.NUM_WORKERS"])
        features = Features(classifier.backbone, classifier.preprocessing, storage)
        precision = quickest_precision(device, settings["TRAIN.PRECISION"])
        labeled, unlabeled = dataset.split.labeled + dataset.val, dataset.split.unlabeled
        self.items: list[Item] = labeled + unlabeled
        first_with: dict[str, int] = {}
        # For each row, the first that is the same image.
        self.originals = torch.tensor(
            [first_with.setdefault(dataset.identities.image(item.path), row) for row, item in enumerate(self.items)]
        )
        parts = [(dataset.split.labeled, precision), (dataset.val, "fp32"), (unlabeled, precision)]
        rows = torch.cat([features.of(dataset, *part) for part in parts])
        self.sources = Sources.of(dataset, labeled, unlabeled, rows)
        self.logits = classifier.logits_of(rows.to(device)).cpu()


def _sources_now(run: Run) -> Dataset:
    """Less the files that have changed or gone."""
    manifest, request = run.manifest(), DataRequest.from_config(Config(run.settings, SHARED_OPTIONS))
    image_dir, is_benchmark = run.image_dir(Path(request.root).expanduser().absolute()), request.name in BENCHMARKS
    val = [] if is_benchmark or request.num_labeled >= 0 else manifest.held_out
    sources, digests = run.record.identity[SOURCES], dict(manifest.digests)
    dataset = Dataset(image_dir, manifest.classes, sources, [], manifest.split, val, [], digests, is_benchmark)
    today = file_digests(image_dir, (item.path for item in dataset.train + val), use_cache=bool(request.cache))
    gone = {path for path, digest in today.items() if digest != manifest.digests[path]}
    if len(gone) == len(today):
        raise SemAlignError(f"None of the fit's images is in {image_dir}. Say where they are with --root.")
    if gone:
        logger.warning(f"Left out, as changed or gone since the fit: {len(gone):,} ({some(sorted(gone), 3)}).")
    # An audit lists the copies, whatever the fit has done about them.
    request = replace(request, separate_copies=request.separate_copies or True)
    unchanged = {path: digest for path, digest in today.items() if path not in gone}
    return replace(dataset.without(gone), identities=identify(image_dir, unchanged, manifest.groups, request))
