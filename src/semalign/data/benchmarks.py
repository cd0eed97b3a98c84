"""The four benchmarks, in Dassl's layouts."""

import re
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path

from semalign.data.dataset import Dataset, Item
from semalign.data.images.listing import clean_path, find_images
from semalign.data.request import DataRequest
from semalign.data.splits import (
    draw_split,
    labels_per_class,
    leave_domains_out,
    read_split,
    split_name,
    store_split,
    warn_about_missing_classes,
)
from semalign.errors import SemAlignError, unknown_name
from semalign.utils import limits
from semalign.utils.files import read_text

DEFAULT_LABELS_PER_CLASS = 10  # for each class and source, where DATASET.NUM_LABELED does not say

Parts = dict[tuple[str, str], list[Item]]  # by domain, and "train" or "val"
_LIST_ROW = re.compile(r"(?P<path>.+)[\s;,](?P<label>\d{1,9})")


@dataclass(frozen=True, kw_only=True)
class Benchmark(ABC):
    name: str  # DATASET.NAME
    key: str  # in commands and sweeps
    title: str  # in tables
    folder: str
    domains: tuple[str, ...]
    domain_sizes: tuple[int, ...]  # in images
    num_classes: int
    image_folder: str = ""
    split_folder: str = "splits_ssdg"
    allows_short_classes: bool = False

    @abstractmethod
    def read_parts(self, folder: Path, domains: list[str]) -> tuple[list[str], Parts]:
        """The class names in label order, and the images of these domains."""

    @property
    def download_hint(self) -> str:
        return f"Check --root, or run `semalign download {self.key} --root ROOT`."

    def read(self, request: DataRequest) -> Dataset:
        if len(request.target_domains) == 0:
            raise SemAlignError(f"{self.title} needs --target-domains. Choose from: {', '.join(self.domains)}.")
        sources, targets = leave_domains_out(self.domains, request.source_domains, request.target_domains)
        folder = Path(request.root).expanduser().absolute() / self.folder
        if not folder.is_dir():
            raise SemAlignError(f"{self.title} is not at {folder}. {self.download_hint}")
        class_names, parts = self.read_parts(folder, sources + targets)
        pool = [item for domain in sources for item in parts[domain, "train"]]
        val = [item for domain in sources for item in parts[domain, "val"]]
        test = [item for domain in targets for item in parts[domain, "train"] + parts[domain, "val"]]
        warn_about_missing_classes(pool + test, class_names)

        labels = (
            request.num_labeled
            if request.num_labeled >= 0
            else DEFAULT_LABELS_PER_CLASS * len(sources) * len(class_names)
        )
        split_dir = Path(request.split_dir).expanduser().absolute() if request.split_dir else folder / self.split_folder
        split_file = split_dir / split_name(self.domains, sources, targets, labels, request.seed)
        if split_file.exists():
            split = read_split(split_file, pool, targets)
        else:
            per_class = labels_per_class(labels, len(sources), len(class_names))
            split = draw_split(pool, class_names, per_class, request.seed, allow_short=self.allows_short_classes)
            store_split(split_file, split)
        return Dataset(folder / self.image_folder, class_names, sources, targets, split, val, test, is_benchmark=True)


@dataclass(frozen=True, kw_only=True)
class ListedBenchmark(Benchmark):
    """Lists of `<domain>/<class>/<image> <label>` give the parts and the class numbers."""

    list_folders: tuple[str, ...]
    list_names: dict[str, str]
    first_label: int = 0
    dropped: tuple[str, ...] = ()

    def read_parts(self, folder: Path, domains: list[str]) -> tuple[list[str], Parts]:
        names: dict[int, str] = {}
        parts: Parts = {}
        for domain in domains:
            if not (folder / self.image_folder / domain).is_dir():
                expected = Path(self.image_folder, domain, "<class>", "<image>").as_posix()
                raise wrong_layout(folder, expected, self.download_hint)
            for part, pattern in self.list_names.items():
                file = self._find_list(folder, pattern.format(domain))
                rows = [(path, label) for path, label in read_list(file) if path not in self.dropped]
                for path, label in rows:
                    steps = path.split("/")
                    if len(steps) != 3 or steps[0] != domain:
                        raise SemAlignError(f"{file}: expected {domain}/<class>/<image>, found {path}.")
                    if names.setdefault(label, steps[1]) != steps[1]:
                        raise SemAlignError(f"{file}: label {label} is both {names[label]} and {steps[1]}.")
                parts[domain, part] = [Item(path, label - self.first_label, domain) for path, label in rows]
        if sorted(names) != list(range(self.first_label, self.first_label + len(names))):
            raise SemAlignError(f"The labels in {self.title}'s lists must count from {self.first_label} without a gap.")
        return [names[label] for label in sorted(names)], parts

    def _find_list(self, folder: Path, name: str) -> Path:
        candidates = [folder / lists / name for lists in self.list_folders]
        for file in candidates:
            if file.is_file():
                return file
        raise SemAlignError(f"{self.title}'s list {candidates[0]} is missing. {self.download_hint}")


class FolderBenchmark(Benchmark):
    """`<domain>/{train,val}/<class>/<image>`, with classes numbered in case-sensitive order."""

    def read_parts(self, folder: Path, domains: list[str]) -> tuple[list[str], Parts]:
        expected = f"{domains[0]}/{{train,val}}/<class>/<image>"
        paths = {}
        for domain in domains:
            for part in ("train", "val"):
                if not (folder / domain / part).is_dir():
                    raise wrong_layout(folder, expected, self.download_hint)
                paths[domain, part] = find_images(folder / domain / part)
        if any(path.count("/") != 1 for part in paths.values() for path in part):
            raise wrong_layout(folder, expected, self.download_hint)
        names = sorted({path.split("/")[0] for part in paths.values() for path in part})
        labels = {name: label for label, name in enumerate(names)}
        return names, {
            (domain, part): [Item(f"{domain}/{part}/{path}", labels[path.split("/")[0]], domain) for path in found]
            for (domain, part), found in paths.items()
        }


PACS = ListedBenchmark(
    name="SSDGPACS",
    key="pacs",
    title="PACS",
    folder="pacs",
    domains=("art_painting", "cartoon", "photo", "sketch"),
    domain_sizes=(2048, 2344, 1670, 3929),
    num_classes=7,
    image_folder="images",
    list_folders=("splits",),
    list_names={"train": "{}_train_kfold.txt", "val": "{}_crossval_kfold.txt"},
    first_label=1,
    dropped=("sketch/dog/n02103406_4068-1.png",),
)
OFFICE_HOME = FolderBenchmark(
    name="SSDGOfficeHome",
    key="officehome",
    title="OfficeHome",
    folder="office_home_dg",
    domains=("art", "clipart", "product", "real_world"),
    domain_sizes=(2427, 4365, 4439, 4357),
    num_classes=65,
)
DIGITS_DG = FolderBenchmark(
    name="SSDGDigitsDG",
    key="digitsdg",
    title="DigitsDG",
    folder="digits_dg",
    domains=("mnist", "mnist_m", "svhn", "syn"),
    domain_sizes=(6000, 6000, 6000, 6000),
    num_classes=10,
)
MINI_DOMAIN_NET = ListedBenchmark(
    name="SSDGMiniDomainNet",
    key="minidomainnet",
    title="miniDomainNet",
    folder="domainnet",
    domains=("clipart", "painting", "real", "sketch"),
    domain_sizes=(18703, 31202, 65609, 24492),
    num_classes=126,
    split_folder="splits_mini_ssdg",
    allows_short_classes=True,
    list_folders=("splits_mini", "splits_mini_ssdg"),
    list_names={"train": "{}_train.txt", "val": "{}_test.txt"},
)
BENCHMARKS: dict[str, Benchmark] = {each.name: each for each in (PACS, OFFICE_HOME, DIGITS_DG, MINI_DOMAIN_NET)}


def dataset_config(name: str) -> str:
    """The config file that a short name stands for. A file's own name is returned as it is."""
    files = {each.key: f"configs/datasets/ssdg_{each.key}.yaml" for each in BENCHMARKS.values()}
    files |= {name: f"configs/datasets/{name}.yaml" for name in ("folder", "folder_paper")}
    if name.lower() not in files and not name.endswith((".yaml", ".yml")):
        raise unknown_name("dataset", name, files)
    return files.get(name.lower(), name)


def read_list(path: Path) -> list[tuple[str, int]]:
    """The `path label` lines of a list."""
    rows = []
    for number, line in enumerate(read_text(path, limits.LIST_BYTES).split("\n"), start=1):
        if not line.strip():
            continue
        if not (row := _LIST_ROW.fullmatch(line.strip())):
            raise SemAlignError(f"{path}, line {number}: expected `path label`, found {line[:80]!r}.")
        rows.append((clean_path(row["path"].rstrip(" ;,")), int(row["label"])))
    if not rows:
        raise SemAlignError(f"The list {path} is empty. Get a fresh copy.")
    return rows


def wrong_layout(folder: Path, expected: str, cure: str) -> SemAlignError:
    images = find_images(folder)
    found = images[0] if images else "no images"
    return SemAlignError(f"Unexpected layout in {folder}. Expected: {expected}  Found: {found}\n{cure}")
