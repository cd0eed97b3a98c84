"""The benchmarks' readers, the labeled/unlabeled split and its files, and the domain sampler."""

import json
import os
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import CLASS_NAMES, TINY, config, make_miniature, refusal, snapshot

from semalign.data.benchmarks import BENCHMARKS
from semalign.data.dataset import Item
from semalign.data.loading.sampling import DomainSampler
from semalign.data.registry import read_dataset
from semalign.data.splits import draw_split

PACS = TINY | {"DATASET.NAME": "SSDGPACS", "DATASET.TARGET_DOMAINS": "photo", "DATASET.NUM_LABELED": 21}


@pytest.fixture
def pacs(tmp_path):
    return make_miniature(tmp_path, "pacs")


def read(root, changes=None):
    return read_dataset(config(root, changes, base=PACS))


def test_splits_match_those_of_ssdg_benchmarks_generator(real_data, tmp_path):
    digests = json.loads((real_data / "splits/pacs_digests.json").read_text())
    assert len(digests) == 16
    for name, expected in digests.items():
        target, labels, seed = name.replace("_nlab", " ").replace("_seed", " ").split()
        changes = {"DATASET.TARGET_DOMAINS": target, "DATASET.NUM_LABELED": labels, "SEED": seed}
        split = read(real_data, changes | {"DATASET.SPLIT_DIR": tmp_path}).split
        assert {"labeled": len(split.labeled), "unlabeled": len(split.unlabeled), "sha256": split.digest} == expected


def test_ssdg_benchmarks_own_file_is_found(real_data):
    changes = {"DATASET.TARGET_DOMAINS": "art_painting", "DATASET.NUM_LABELED": 210}
    dataset = read(real_data, changes | {"DATASET.SPLIT_DIR": real_data / "splits"})
    assert (dataset.split.origin, dataset.split.digest[:12], len(dataset.test)) == ("found", "58db626489e7", 2048)


@pytest.mark.parametrize("seed", range(20))
def test_a_split_is_disjoint_and_exact(seed):
    rng = random.Random(seed)
    per_class, cells = (
        rng.randint(1, 4),
        [(d, c) for d in "abcde"[: rng.randint(1, 5)] for c in range(rng.randint(2, 6))],
    )
    pool = [Item(f"{d}/{c}/{n}", c, d) for d, c in cells for n in range(per_class + rng.randint(0, 5))]
    split = draw_split(pool, "uvwxyz", per_class, seed)
    assert sorted(split.labeled + split.unlabeled) == sorted(pool)
    assert Counter((item.domain, item.label) for item in split.labeled) == dict.fromkeys(cells, per_class)


@pytest.mark.parametrize("seed", range(3))
def test_a_split_does_not_depend_on_the_order_of_a_listing(images, monkeypatch, seed):
    expected, scandir = read_dataset(config(images)).split, os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: sorted(scandir(path), key=lambda _: rng.random()))
    rng = random.Random(seed)
    assert read_dataset(config(images)).split == expected


@pytest.mark.parametrize("benchmark", BENCHMARKS.values(), ids=lambda each: each.key)
def test_classes_and_splits_of_each_benchmark(miniatures, benchmark):
    classes, target = len(CLASS_NAMES[benchmark.key]), benchmark.domains[1]
    changes = {"DATASET.NAME": benchmark.name, "DATASET.TARGET_DOMAINS": target, "DATASET.NUM_LABELED": 3 * classes}
    dataset = read(miniatures, changes)
    assert dataset.class_names == CLASS_NAMES[benchmark.key]
    assert classes == benchmark.num_classes
    assert len(dataset.split.labeled) == len(dataset.split.unlabeled) == len(dataset.test) == 3 * classes
    assert {item.domain for item in dataset.test} == {target}
    assert not any(item.path.startswith(f"{target}/") for item in dataset.train + dataset.val)
    assert (miniatures / benchmark.folder / benchmark.split_folder / f"{target}_nlab{3 * classes}_seed1.json").exists()


def test_a_short_class_is_refused_except_in_minidomainnet(pacs, miniatures):
    assert "dog in art_painting has 2 training images, but 3" in refusal(read, pacs, {"DATASET.NUM_LABELED": 63})
    changes = {"DATASET.NAME": "SSDGMiniDomainNet", "DATASET.TARGET_DOMAINS": "real", "DATASET.NUM_LABELED": 1890}
    assert len(read(miniatures, changes).split.labeled) == 3 * 126 * 2


def test_a_file_wins_is_never_rewritten_and_says_where_it_came_from(pacs):
    first, file = read(pacs).split, pacs / "pacs/splits_ssdg/photo_nlab21_seed1.json"
    assert (first.origin, read(pacs).split) == ("generated", first)
    file.write_text(json.dumps({"train_x": first.unlabeled, "train_u": first.labeled}))
    before = snapshot(pacs)
    assert (read(pacs).split.labeled, read(pacs).split.origin) == (first.unlabeled, "found")
    assert snapshot(pacs) == before


def test_source_order_changes_nothing_other_sources_have_their_own_file_and_zero_is_a_seed(pacs):
    two = read(pacs, {"DATASET.SOURCE_DOMAINS": ["sketch", "cartoon"], "DATASET.NUM_LABELED": 21})
    assert (two.sources, len(read(pacs).split.labeled)) == (["cartoon", "sketch"], 21)
    assert read(pacs, {"DATASET.SOURCE_DOMAINS": ["sketch", "art_painting", "cartoon"]}).split == read(pacs).split
    assert read(pacs, {"SEED": 0}).split != read(pacs).split


def test_runs_that_start_together_share_one_split(pacs):
    with ThreadPoolExecutor(4) as threads:
        assert len(set(threads.map(lambda _: read(pacs).split.digest, range(4)))) == 1


def test_a_read_only_dataset_is_not_written(pacs):
    before = snapshot(pacs)
    (pacs / "pacs").chmod(0o555)
    assert read(pacs).split.origin == "generated"
    assert snapshot(pacs) == before


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (["photo/dog/000000.jpg", 0, "photo"], "a target image"),
        (["sketch/dog/000002.jpg", 0, "sketch"], "not a training image"),
        (["sketch/dog/000000.jpg", 3, "sketch"], "has label 0 in sketch"),
        (["sketch/dog/000000.jpg", 0, "sketch"], "twice"),
        ("sketch", "expected [path, label, domain]"),
    ],
)
def test_a_wrong_split_file_is_refused(pacs, row, cause):
    split = read(pacs).split
    content = {"train_x": split.labeled, "train_u": [*split.unlabeled, row]}
    (pacs / "pacs/splits_ssdg/photo_nlab21_seed1.json").write_text(json.dumps(content))
    assert cause in refusal(read, pacs)


def test_older_office_home_files_with_numbered_folders(miniatures, tmp_path):
    content = {"train_x": [["art/train/000_Alarm_Clock/000000.jpg", 0, "art"]], "train_u": []}
    (tmp_path / "product_nlab21_seed1.json").write_text(json.dumps(content))
    changes = {"DATASET.NAME": "SSDGOfficeHome", "DATASET.TARGET_DOMAINS": "product", "DATASET.SPLIT_DIR": tmp_path}
    assert read(miniatures, changes).split.labeled == [Item("art/train/Alarm_Clock/000000.jpg", 0, "art")]


def test_lists_may_have_backslashes_blank_lines_and_a_byte_order_mark(pacs):
    (pacs / "pacs").chmod(0o555)
    expected = read(pacs)
    for file in (pacs / "pacs/splits").iterdir():
        text = file.read_text().replace("/", "\\").replace(" ", " \t").replace("\n", " \r\n\r\n")
        file.write_bytes(text.encode("utf-8-sig"))
    assert read(pacs) == expected


def test_the_original_office_home_is_refused_with_the_expected_and_the_found_layout(tmp_path):
    (tmp_path / "office_home_dg/Art/Alarm_Clock").mkdir(parents=True)
    (tmp_path / "office_home_dg/Art/Alarm_Clock/1.jpg").touch()
    message = refusal(read, tmp_path, {"DATASET.NAME": "SSDGOfficeHome", "DATASET.TARGET_DOMAINS": "art"})
    assert "{train,val}/<class>/<image>  Found: Art/Alarm_Clock/1.jpg" in message


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"DATASET.TARGET_DOMAINS": "foto"}, "Did you mean 'photo'? Choose from: art_painting"),
        ({"DATASET.SOURCE_DOMAINS": ["photo", "sketch"]}, "both a source and the target"),
        ({"DATASET.TARGET_DOMAINS": []}, "needs --target-domains"),
        ({"DATASET.ROOT": "nowhere"}, "semalign download pacs"),
        ({"DATASET.NUM_LABELED": 10}, "Give 21 or more"),
        ({"DATASET.NAME": "PAKS"}, "Unknown dataset"),
    ],
)
def test_refusals(miniatures, changes, cause):
    assert cause in refusal(read, miniatures, changes)


def test_a_domain_too_small_for_a_batch_is_repeated():
    batches = list(DomainSampler([range(3), range(10, 19)], 4).one_pass(random.Random(0)))
    assert [set(batch[:4]) for batch in batches] == [{0, 1, 2}] * 2
    assert len({entry for batch in batches for entry in batch[4:]}) == 8
