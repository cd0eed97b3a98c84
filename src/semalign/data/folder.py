"""SSDGFolder: the user's own images, in folders or named by a table."""

import hashlib
import unicodedata
from collections import Counter
from pathlib import Path

from yacs.config import CfgNode

from semalign.data.dataset import NO_LABEL, Dataset, Item, Split, choose_domains, report_gaps
from semalign.data.label_table import ONE_DOMAIN, Entry, check_spellings, clean_name, read_label_table
from semalign.data.listing import find_images
from semalign.data.splits import draw_split, labels_per_class, read_split, split_name, store_split
from semalign.errors import SemAlignError, some

_UNLABELED = ("unlabeled", "unlabelled")
_PARTS = {"train", "val", "test", "valid", "validation"}


def read_folder(cfg: CfgNode) -> Dataset:
    options = cfg.DATASET
    root = Path(options.ROOT).expanduser().absolute()
    if not options.ROOT or not root.is_dir():
        raise SemAlignError(f"--root must name the folder of your images; '{options.ROOT}' is not a folder.")
    entries = _from_table(root, options.TABLE) if options.TABLE else _from_folders(root)
    check_spellings({entry.class_name for entry in entries}, "classes", root)
    check_spellings({entry.domain for entry in entries}, "domains", root)
    domains = sorted({entry.domain for entry in entries})
    named = [[clean_name(name) for name in names] for names in (options.SOURCE_DOMAINS, options.TARGET_DOMAINS)]
    sources, targets = choose_domains(domains, *named)

    class_names = sorted({entry.class_name for entry in entries if entry.domain in sources + targets} - {""})
    labels = {name: label for label, name in enumerate(class_names)}
    items = [Item(path, labels.get(name, NO_LABEL), domain) for path, name, domain in entries]
    items.sort(key=lambda item: (item.domain, item.label, item.path))
    pool = [item for item in items if item.domain in sources]
    test = [item for item in items if item.domain in targets and item.label != NO_LABEL]
    if len({item.label for item in pool} - {NO_LABEL}) < 2:
        raise SemAlignError(f"The sources in {root} need labeled images of two classes or more, in <class> folders.")
    if targets and not test:
        raise SemAlignError(f"The target {some(targets)} has no labeled image to test on. Leave out --target-domains.")
    report_gaps(pool + test, class_names)

    hides_labels = options.NUM_LABELED >= 0
    labeled_domains = len({item.domain for item in pool if item.label != NO_LABEL})
    per_class = labels_per_class(options.NUM_LABELED, labeled_domains, len(class_names)) if hides_labels else 1
    pool, val = _hold_out(pool, options.VAL_PERCENT, keep=per_class)
    name = split_name(domains, sources, targets, options.NUM_LABELED, cfg.SEED)
    # Stored only on request: a file left among the images would hide those added later.
    split_file = Path(options.SPLIT_DIR).expanduser().absolute() / name if options.SPLIT_DIR else None
    if not hides_labels:
        split = Split([i for i in pool if i.label != NO_LABEL], [i for i in pool if i.label == NO_LABEL], "found")
    elif split_file and split_file.exists():
        split = read_split(split_file, pool, targets)
    else:
        split = draw_split(pool, class_names, per_class, cfg.SEED)
        if split_file:
            store_split(split_file, split)
    return Dataset(root, class_names, sources, targets, split, val, test)


def _from_table(root: Path, table: str) -> list[Entry]:
    path = Path(table).expanduser()
    entries = read_label_table(path if path.exists() else root / path)
    return [entry._replace(path=_as_on_disk(root, entry.path)) for entry in entries]


def _as_on_disk(root: Path, path: str) -> str:
    """An accent can be one character or two, and a table need not agree with the disk."""
    if path.isascii():
        return path
    spellings = [path, unicodedata.normalize("NFC", path), unicodedata.normalize("NFD", path)]
    return next((spelling for spelling in spellings if (root / spelling).exists()), path)


def _from_folders(root: Path) -> list[Entry]:
    paths = [path.split("/") for path in find_images(root)]
    depths = Counter(len(steps) for steps in paths if not {step.lower() for step in steps} & {*_UNLABELED})
    depth = depths.most_common(1)[0][0] if depths else 3

    def refusal(found: str) -> SemAlignError:
        return SemAlignError(
            f"Unexpected layout in {root}. Expected: <domain>/<class>/<image> or <class>/<image>  Found: {found}\n"
            "Point --root one level up or down, move that file, or list the images in DATASET.TABLE."
        )

    if not paths:
        raise refusal("no images")
    entries = []
    for steps in paths:
        folders = [clean_name(step) for step in ([ONE_DOMAIN, *steps] if depth == 2 else steps)[:-1]]
        is_unlabeled = len(folders) >= 2 and folders[1].lower() in _UNLABELED  # may have folders of its own
        if depth not in (2, 3) or not (is_unlabeled or len(folders) == 2) or folders[0].lower() in _UNLABELED:
            raise refusal("/".join(steps))
        entries.append(Entry("/".join(steps), "" if is_unlabeled else folders[1], folders[0]))
    if {entry.class_name.lower() for entry in entries} <= _PARTS:
        raise refusal(entries[0].path)
    return entries


def _hold_out(pool: list[Item], share: float, keep: int) -> tuple[list[Item], list[Item]]:
    """Take a share of each domain's classes for validation: the same images for every seed."""
    cells: dict[tuple[str, int], list[Item]] = {}
    for item in pool:
        if item.label != NO_LABEL:
            cells.setdefault((item.domain, item.label), []).append(item)
    held_out = set()
    for items in cells.values():
        items.sort(key=lambda item: hashlib.sha256(item.path.encode(errors="surrogateescape")).digest())
        held_out.update(items[: max(0, min(int(len(items) * share + 1e-9), len(items) - keep))])
    return [item for item in pool if item not in held_out], [item for item in pool if item in held_out]
