"""A fit's folder, opened with the features of its source images. Those of the target are never read."""

from pathlib import Path

import torch

from semalign.config.keys import FIT
from semalign.config.tree import Settings
from semalign.data.benchmarks import BENCHMARKS
from semalign.data.dataset import Dataset, Item, Split
from semalign.data.digests import file_digests
from semalign.data.store import Storage
from semalign.devices import choose_device
from semalign.errors import SemAlignError, some
from semalign.fitting.features import Features, quickest_precision
from semalign.fitting.sources import Sources
from semalign.inference.checkpoint import load_classifier
from semalign.log import logger
from semalign.runs.earlier_run import EarlierRun


class StoredFit:
    """`items` are the rows of `sources` and `logits`. Held-out images count as labeled, and hidden labels as none."""

    def __init__(self, path: Path, root: str = "") -> None:
        run = EarlierRun(path)
        if run.identity["TRAINER.NAME"] != FIT:
            raise SemAlignError(
                f"{path} holds a run of {run.identity['TRAINER.NAME']}. Run `semalign fit` on its images."
            )
        self.folder, self.settings = run.folder, run.settings(root)
        device = choose_device(self.settings["USE_CUDA"])
        self.classifier = classifier = load_classifier(run.folder.path).to(device)
        self.dataset = dataset = _sources_now(run, self.settings)
        storage = Storage(device, self.settings["DATASET.CACHE"], self.settings["DATALOADER.NUM_WORKERS"])
        features = Features(classifier.backbone, classifier.preprocessing, storage)
        precision = quickest_precision(device, self.settings["TRAIN.PRECISION"])
        labeled, unlabeled = dataset.split.labeled + dataset.val, dataset.split.unlabeled
        self.items: list[Item] = labeled + unlabeled
        first_with: dict[str, int] = {}
        # For each row, the first with the same bytes.
        self.originals = torch.tensor(
            [first_with.setdefault(dataset.digests[i.path], row) for row, i in enumerate(self.items)]
        )
        parts = [(dataset.split.labeled, precision), (dataset.val, "fp32"), (unlabeled, precision)]
        rows = torch.cat([features.of(dataset, *part) for part in parts])
        self.sources = Sources.of(dataset, labeled, unlabeled, rows)
        self.logits = classifier.logits_of(rows.to(device)).cpu()


def _sources_now(run: EarlierRun, settings: Settings) -> Dataset:
    """Less the files that have changed or gone."""
    manifest, root = run.manifest, Path(settings["DATASET.ROOT"]).expanduser().absolute()
    benchmark = BENCHMARKS.get(settings["DATASET.NAME"])
    image_dir = root / benchmark.folder / benchmark.image_folder if benchmark else root
    split, sources = Split(manifest.labeled, manifest.unlabeled, ""), run.identity["DATASET.SOURCE_DOMAINS"]
    dataset = Dataset(
        image_dir, manifest.classes, sources, [], split, manifest.held_out, [], manifest.digests, bool(benchmark)
    )
    today = file_digests(
        image_dir, (item.path for item in dataset.train + dataset.val), use_cache=bool(settings["DATASET.CACHE"])
    )
    gone = {path for path, digest in today.items() if digest != manifest.digests[path]}
    if len(gone) == len(today):
        raise SemAlignError(f"None of the fit's images is in {image_dir}. Say where they are with --root.")
    if gone:
        logger.warning(f"Left out, as changed or gone since the fit: {len(gone):,} ({some(sorted(gone), 3)}).")
    return dataset.without(gone)
