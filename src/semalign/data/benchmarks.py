"""The four built-in benchmarks: PACS, Office-Home, Digits-DG and miniDomainNet.

They are read from the folder layouts that Dassl uses. `BENCHMARKS` holds them by DATASET.NAME.
"""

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
    split_file_name,
    store_split,
    warn_about_missing_classes,
)
from semalign.errors import SemAlignError, unknown_name
from semalign.utils import limits
from semalign.utils.files import read_text

DEFAULT_LABELS_PER_CLASS = 10  # in each source domain, if DATASET.NUM_LABELED is not set

OfficialSplits = dict[tuple[str, str], list[Item]]  # the images by (domain, "train" or "val")
_LIST_ROW = re.compile(r"(?P<path>.+)[\s;,](?P<label>\d{1,9})")


@dataclass(frozen=True, kw_only=True)
class Benchmark(ABC):
    """A domain generalization benchmark: what it contains, and where its files are.

    Attributes:
        name: The value of DATASET.NAME, such as "SSDGPACS".
        key: The short name in commands and sweeps, such as "pacs".
        title: The name in tables and messages, such as "PACS".
        folder: The benchmark's folder under the dataset root.
        domains: The names of the domains.
        domain_sizes: The number of images in each domain.
        num_classes: The number of classes.
        image_folder: The subfolder of `folder` that holds the domains, if there is one.
        split_folder: The subfolder of `folder` that holds the labeled/unlabeled split files.
        allows_short_classes: Whether a class may have fewer images than the labels that are asked for.
    """

    name: str
    key: str
    title: str
    folder: str
    domains: tuple[str, ...]
    domain_sizes: tuple[int, ...]
    num_classes: int
    image_folder: str = ""
    split_folder: str = "splits_ssdg"
    allows_short_classes: bool = False

    def read(self, request: DataRequest) -> Dataset:
        """Read the benchmark with the request's target domains left out.

        The sources keep their official train and validation splits, and all images of a target are test images. The
        labeled/unlabeled split is read from its file if there is one; otherwise it is drawn and saved there.

        Raises:
            SemAlignError: If no target is named, or the files are missing or laid out differently.
        """
        if len(request.target_domains) == 0:
            raise SemAlignError(f"{self.title} needs --target-domains. Choose from: {', '.join(self.domains)}.")
        sources, targets = leave_domains_out(self.domains, request.source_domains, request.target_domains)
        folder = Path(request.root).expanduser().absolute() / self.folder
        if not folder.is_dir():
            raise SemAlignError(f"{self.title} is not at {folder}. {self.download_hint}")
        class_names, official = self.read_official_splits(folder, sources + targets)
        pool = [item for domain in sources for item in official[domain, "train"]]
        val = [item for domain in sources for item in official[domain, "val"]]
        test = [item for domain in targets for item in official[domain, "train"] + official[domain, "val"]]
        warn_about_missing_classes(pool + test, class_names)

        num_labeled = request.num_labeled
        if num_labeled < 0:
            num_labeled = DEFAULT_LABELS_PER_CLASS * len(sources) * len(class_names)
        split_dir = Path(request.split_dir).expanduser().absolute() if request.split_dir else folder / self.split_folder
        split_file = split_dir / split_file_name(self.domains, sources, targets, num_labeled, request.seed)
        if split_file.exists():
            split = read_split(split_file, pool, targets)
        else:
            per_class = labels_per_class(num_labeled, len(sources), len(class_names))
            split = draw_split(pool, class_names, per_class, request.seed, allow_short=self.allows_short_classes)
            store_split(split_file, split)
        return Dataset(folder / self.image_folder, class_names, sources, targets, split, val, test, is_benchmark=True)

    @abstractmethod
    def read_official_splits(self, folder: Path, domains: list[str]) -> tuple[list[str], OfficialSplits]:
        """Return the class names in label order, and the official train and validation images of these domains."""

    @property
    def download_hint(self) -> str:
        """Return the advice that ends an error about missing files."""
        return f"Check --root, or run `semalign download {self.key} --root ROOT`."


@dataclass(frozen=True, kw_only=True)
class ListedBenchmark(Benchmark):
    """A benchmark whose splits and labels come from text files with lines of `<domain>/<class>/<image> <label>`.

    Attributes:
        list_folders: The subfolders that may hold the lists, in the order in which they are searched.
        list_names: The file name of the "train" list and of the "val" list, with {} for the domain.
        first_label: The label that the lists give to the first class.
        dropped: The listed images that the protocol ignores.
    """

    list_folders: tuple[str, ...]
    list_names: dict[str, str]
    first_label: int = 0
    dropped: tuple[str, ...] = ()

    def read_official_splits(self, folder: Path, domains: list[str]) -> tuple[list[str], OfficialSplits]:
        """Return the class names in label order, and the images in these domains' train and validation lists."""
        names: dict[int, str] = {}
        splits: OfficialSplits = {}
        for domain in domains:
            if not (folder / self.image_folder / domain).is_dir():
                expected = Path(self.image_folder, domain, "<class>", "<image>").as_posix()
                raise _layout_error(folder, expected, self.download_hint)
            for split, pattern in self.list_names.items():
                file = self._find_list(folder, pattern.format(domain))
                rows = [(path, label) for path, label in _read_list(file) if path not in self.dropped]
                for path, label in rows:
                    parts = path.split("/")
                    if len(parts) != 3 or parts[0] != domain:
                        raise SemAlignError(f"{file}: expected {domain}/<class>/<image>, found {path}.")
                    if names.setdefault(label, parts[1]) != parts[1]:
                        raise SemAlignError(f"{file}: label {label} is both {names[label]} and {parts[1]}.")
                splits[domain, split] = [Item(path, label - self.first_label, domain) for path, label in rows]
        if sorted(names) != list(range(self.first_label, self.first_label + len(names))):
            raise SemAlignError(f"The labels in {self.title}'s lists must count from {self.first_label} without a gap.")
        return [names[label] for label in sorted(names)], splits

    def _find_list(self, folder: Path, name: str) -> Path:
        candidates = [folder / list_folder / name for list_folder in self.list_folders]
        for file in candidates:
            if file.is_file():
                return file
        raise SemAlignError(f"{self.title}'s list {candidates[0]} is missing. {self.download_hint}")


class FolderBenchmark(Benchmark):
    """A benchmark that is laid out as `<domain>/{train,val}/<class>/<image>`."""

    def read_official_splits(self, folder: Path, domains: list[str]) -> tuple[list[str], OfficialSplits]:
        """Return the class names in case-sensitive order, and the images in these domains' train and val folders."""
        expected = f"{domains[0]}/{{train,val}}/<class>/<image>"
        listings = {}
        for domain in domains:
            for split in ("train", "val"):
                if not (folder / domain / split).is_dir():
                    raise _layout_error(folder, expected, self.download_hint)
                listings[domain, split] = find_images(folder / domain / split)
        if any(path.count("/") != 1 for paths in listings.values() for path in paths):
            raise _layout_error(folder, expected, self.download_hint)
        names = sorted({path.split("/")[0] for paths in listings.values() for path in paths})
        labels = {name: label for label, name in enumerate(names)}
        return names, {
            (domain, split): [Item(f"{domain}/{split}/{path}", labels[path.split("/")[0]], domain) for path in paths]
            for (domain, split), paths in listings.items()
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
    """Return the config file for a dataset's short name, such as "pacs". A YAML file's path is returned unchanged."""
    files = {each.key: f"configs/datasets/ssdg_{each.key}.yaml" for each in BENCHMARKS.values()}
    files |= {name: f"configs/datasets/{name}.yaml" for name in ("folder", "folder_paper")}
    if name.lower() not in files and not name.endswith((".yaml", ".yml")):
        raise unknown_name("dataset", name, files)
    return files.get(name.lower(), name)


def _read_list(path: Path) -> list[tuple[str, int]]:
    """Parse an image list, which has `path label` on each line."""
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


def _layout_error(folder: Path, expected: str, cure: str) -> SemAlignError:
    """Return an error that shows the expected layout beside the path of an image that is really there."""
    images = find_images(folder)
    found = images[0] if images else "no images"
    return SemAlignError(f"Unexpected layout in {folder}. Expected: {expected}  Found: {found}\n{cure}")
