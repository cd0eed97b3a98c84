"""Which source images ssdg-benchmark labels, on generated images in the layouts of PACS and Office-Home."""

import glob
import hashlib
import json
import random
from pathlib import Path
from unittest import mock

import pytest
from support import TINY, checkout, picture, save

from official.checkouts import import_from
from official.stored import store_if_asked, stored
from official.tensors import generator
from semalign.data.registry import read_dataset
from semalign.setup.resolve import build_config

CLASSES = ["dog", "elephant", "giraffe", "guitar", "horse", "house", "person"]
DOMAINS = {
    "SSDGPACS": ["art_painting", "cartoon", "photo", "sketch"],
    "SSDGOfficeHome": ["art", "clipart", "product", "real_world"],
}
BROKEN_IMAGE = "sketch/dog/n02103406_4068-1.png"  # The real PACS lists it, and both programs leave it out.
# Each task has a target domain's number, a number of labels and a seed. 50 labels do not divide among 3 x 7 classes.
TASKS = [(0, 21, 1), (0, 21, 2), (1, 63, 3), (2, 50, 4), (3, 42, 5)]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """The classes differ in size, and PACS's lists are shuffled, so the order of reading matters."""
    root, rng, pixels = tmp_path_factory.mktemp("benchmarks"), generator("benchmarks"), generator("pixels")
    (root / "pacs/splits").mkdir(parents=True)
    for listed, in_folders in zip(*DOMAINS.values(), strict=True):
        for list_name, part, sizes in [("train", "train", rng.integers(4, 10, 7)), ("crossval", "val", [1] * 7)]:
            lines = [f"{BROKEN_IMAGE} 1\n"] if (listed, part) == ("sketch", "train") else []
            for label, name in enumerate(CLASSES):
                for number in range(sizes[label]):
                    path = f"{listed}/{name}/{part}{number}.jpg"
                    lines.append(f"{path} {label + 1}\n")
                    save(picture(label, pixels), root / "pacs/images" / path)
                    save(picture(label, pixels), root / f"office_home_dg/{in_folders}/{part}/{name}/{number}.jpg")
            (root / f"pacs/splits/{listed}_{list_name}_kfold.txt").write_text("".join(rng.permutation(lines)))
    return root


def summary(labeled, unlabeled):
    """The labeled images in order, and a digest of both parts' paths, labels and domains, also in order."""
    digest = hashlib.sha256(json.dumps([labeled, unlabeled]).encode()).hexdigest()
    return {"labeled": [path for path, _, _ in labeled], "unlabeled": len(unlabeled), "sha256": digest}


@pytest.mark.parametrize("dataset", DOMAINS)
def test_ssdg_benchmark_gives_the_stored_splits(dataset, root):
    folder, short_name = checkout("ssdg-benchmark") / "datasets", dataset.removeprefix("SSDG").lower()
    from dassl.config import get_cfg_default

    reader, splits, list_files = getattr(import_from(folder, f"ssdg_{short_name}"), dataset), {}, glob.glob
    for number, labels, seed in TASKS:
        cfg, target = get_cfg_default(), DOMAINS[dataset][number]
        sources = [domain for domain in DOMAINS[dataset] if domain != target]
        cfg.DATASET.update(ROOT=str(root), SOURCE_DOMAINS=sources, TARGET_DOMAINS=[target], NUM_LABELED=labels)
        cfg.SEED = seed
        random.seed(seed)  # as its train.py does
        # For Office-Home, the official code takes files in the file system's order. Ours sorts them.
        with mock.patch("glob.glob", lambda pattern: sorted(list_files(pattern))):
            split_folder = Path(reader(cfg).split_ssdg_dir)
        name = f"{target}_nlab{labels}_seed{seed}.json"
        written = json.loads((split_folder / name).read_text())
        splits[name] = summary(written["train_x"], written["train_u"])
    store_if_asked(f"splits_{short_name}", splits)
    assert splits == stored(f"splits_{short_name}")


@pytest.mark.parametrize("dataset", DOMAINS)
def test_our_reader_writes_the_stored_splits(dataset, root, tmp_path):
    for number, labels, seed in TASKS:
        task = {"DATASET.TARGET_DOMAINS": DOMAINS[dataset][number], "DATASET.NUM_LABELED": labels, "SEED": seed}
        # The split folder is empty, so our reader cannot pick up a file that the official code wrote.
        where = {"DATASET.NAME": dataset, "DATASET.ROOT": root, "DATASET.SPLIT_DIR": tmp_path}
        read_dataset(build_config(TINY, where, task))
    written = {file.name: json.loads(file.read_text()) for file in tmp_path.glob("*.json")}
    splits = {name: summary(split["train_x"], split["train_u"]) for name, split in written.items()}
    assert splits == stored(f"splits_{dataset.removeprefix('SSDG').lower()}")
