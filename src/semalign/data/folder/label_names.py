"""Interpret the names that people give to classes, folders and table cells.

This module decides which names mean a split (`val2017`), which mean "no label" (`n/a`), and which are ambiguous
(`none`). It also defines `ImageEntry`, the record that both the folder reader and the table reader produce.
"""

import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import Literal, NamedTuple

from semalign.errors import SemAlignError

SplitName = Literal["train", "val", "test"]

# A number as a spreadsheet saves it: `1.0`, `1,0` or `1.0e+00`.
DECIMAL = re.compile(r"-?\d{1,15}([.,]\d+|([.,]\d+)?[eE][+-]\d\d)")
# Words in the names of folders whose files accompany the images, but are not to be classified.
AUXILIARY_WORDS = {
    *("mask", "masks", "seg", "segmentation", "segmentations", "annotations", "ann", "labels", "gt", "truth"),
    *("groundtruth", "depth", "thumbnails", "thumbs", "thumbnail", "previews", "overlays"),
}

_SPLIT_WORDS: dict[str, SplitName] = {
    **dict.fromkeys(["train", "training", "trainset"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "validate", "valset", "dev"], "val"),
    **dict.fromkeys(["test", "testing", "testset", "eval", "evaluation", "holdout", "heldout"], "test"),
}
# A split's name run together with another word, as in `publictest` or `testA`.
_COMPOUND_SPLIT = re.compile(r"(?:public|private|ood|id)?(train|val|valid|test)(?:[ab]|data|images|imgs|set)?")
# Words that suggest evaluation data without naming one split.
_EVALUATION_WORDS = {"query", "gallery", "submission", "reserved", "unseen", "ood", "tests", "trainval"}
_FILLERS = {"image", "images", "img", "imgs", "photos", "pictures", "pics", "data", "dataset", "set", "pool", "split"}
_UNLABELED = {"unlabeled", "unlabelled", "unlabel", "nolabel", "nolabels", "notlabeled", "notlabelled", "unannotated"}
_MISSING_WORDS = {"na", "nan", "nat", "null", "notavailable", "tbd", "todo"}
_MISSING_NUMBERS = re.compile(r"-(1|100|99+)")
# Words that could be a class, or could mean "no label".
_AMBIGUOUS = {"none", "nil", "unknown", "unk", "missing", "undefined", "unassigned", "unclassified", "unsorted"}
_LABEL_SEPARATORS = re.compile(r"\s+and\s+|[;|,+&/]")


class ImageEntry(NamedTuple):
    """One image, as its folders or its row in a table describe it.

    Attributes:
        path: The path from the root folder, with forward slashes.
        class_name: The label. It is empty for an unlabeled image.
        domain: The name of the domain, or `ONE_DOMAIN` if the data has no domains.
        split_name: The split that the data assigns to the image, or None if it assigns none.
        group: The id of a group, such as a patient, whose images must all be in one split. It is empty for no group.
        possible_groups: The image's values in columns that are named like groups but were rejected. They do not
            affect this dataset's splits, but may match the groups that a stored model was trained on.
    """

    path: str
    class_name: str
    domain: str
    split_name: SplitName | None = None
    group: str = ""
    possible_groups: tuple[str, ...] = ()


def clean_name(text: str) -> str:
    """Normalise the accents and the whitespace of a name: macOS decomposes accents, and spreadsheets pad cells."""
    return " ".join(unicodedata.normalize("NFC", text).split())


def caseless(text: str) -> str:
    """Normalise the case and the accents of a path, which a table may spell differently from the disk."""
    return unicodedata.normalize("NFC", text).casefold()


def whole_number(name: str) -> str:
    """Return `7` for `7.0` or `7.0e+00`, as spreadsheets save it, and an empty string for any other text."""
    if DECIMAL.fullmatch(name) and (number := float(name.replace(",", "."))).is_integer():
        return str(int(number))
    return ""


def words_of(name: str) -> list[str]:
    """Split a name into lower-case words, without digits or punctuation: `imagePath_2` gives `image` and `path`."""
    spaced = re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z])", " ", unicodedata.normalize("NFKC", name))
    return re.findall(r"[^\W\d_]+", spaced.casefold())


def split_named(name: str) -> SplitName | None:
    """Return the split that the whole name stands for, or None.

    `Training`, `val2017` and `test_set` name splits; `train_station` does not.
    """
    words = [word for word in words_of(name) if word not in _FILLERS]
    return _SPLIT_WORDS.get(words[0]) if len(words) == 1 else None


def first_split_mentioned(name: str) -> SplitName | None:
    """Return the first split that any word of the name stands for, or None.

    Unlike `split_named`, this accepts `seg_train`, which is a split only if it is beside a name such as `seg_test`.
    """
    return next((_SPLIT_WORDS[word] for word in words_of(name) if word in _SPLIT_WORDS), None)


def splits_mentioned(name: str) -> set[SplitName]:
    """Return every split that a name mentions, in any spelling, such as `publictest`, `held-out` or `train+val`."""
    words = words_of(name)
    words += [first + "out" for first, second in itertools.pairwise(words) if second == "out"]
    words += [match[1] for word in words if (match := _COMPOUND_SPLIT.fullmatch(word))]
    return {_SPLIT_WORDS[word] for word in words if word in _SPLIT_WORDS}


def suggests_evaluation_data(name: str) -> bool:
    """Return whether a folder or a file of this name may hold validation or test images."""
    return bool(splits_mentioned(name) - {"train"} or _EVALUATION_WORDS.intersection(words_of(name)))


def could_mean_unknown(name: str) -> bool:
    """Return whether the name is a word such as `none` or `unknown`, which may stand for a missing value."""
    return name.casefold() in _AMBIGUOUS


def means_unlabeled(name: str) -> bool:
    """Return whether the name is a spelling of "unlabeled", such as `_unlabelled`, `no label` or `Unlabeled images`."""
    return "".join(word for word in words_of(name) if word not in _FILLERS) in _UNLABELED


def is_blank(cell: str) -> bool:
    """Return whether a cell is empty or holds a placeholder for a missing value, such as `n/a`, `?` or `-1`."""
    letters = "".join(char for char in cell.casefold() if char.isalnum())
    is_punctuation = not cell.strip("-–—?._ ") or cell == r"\N"
    is_missing_word = letters in _MISSING_WORDS and not cell.endswith("+")  # Na+ is an ion
    return is_punctuation or is_missing_word or means_unlabeled(cell) or bool(_MISSING_NUMBERS.fullmatch(cell))


def find_missing_labels(labels: Collection[str], origin: Path) -> set[str]:
    """Return those of a dataset's labels that mean "no label", such as `n/a`.

    Args:
        labels: All the distinct labels of the dataset. Each is judged in the light of the others.
        origin: The folder or the table that they come from, for error messages.

    Raises:
        SemAlignError: A label could be either a class or a placeholder, or it combines several classes.
    """
    missing = {label for label in labels if is_blank(label)}
    classes = set(labels) - missing
    for label in sorted(set(labels) - {""}):
        is_ambiguous = _could_be_a_class(label, classes) if label in missing else _could_be_a_placeholder(label)
        if is_ambiguous:
            raise SemAlignError(
                f"In {origin}, the label '{label}' could be a class, or could mean that an image has no label.\n"
                "If it is a class, add DATASET.LITERAL_LABELS True. If not, rename it to 'unlabeled'."
            )
    _refuse_multiple_labels(classes, origin)
    return missing


def check_spellings(names: Collection[str], kind: str, origin: Path, *, only_case: bool = False) -> None:
    """Refuse two names that are probably one name spelt in two ways, such as `Cat` and `cat`.

    Args:
        names: The distinct names.
        kind: What they are, in the plural, for the error message: "classes" or "domains".
        origin: The folder or the table that they come from, for the error message.
        only_case: Refuse only names that differ in case. By default, names are also refused if they differ in a
            final full stop, in the leading zeros of a number, or in the Unicode form of a character.
    """
    seen: dict[str, str] = {}
    for name in sorted(names):
        normalised = name.casefold()
        if not only_case:
            normalised = re.sub(r"^0+(?=\d+$)", "", unicodedata.normalize("NFKC", normalised).rstrip("."))
        if (other := seen.setdefault(normalised, name)) != name:
            raise SemAlignError(
                f"{origin} has {kind} '{other}' and '{name}', whose names are almost the same. "
                "Spell them alike to merge them, or rename one."
            )


def _could_be_a_class(placeholder: str, classes: Collection[str]) -> bool:
    """Return whether a placeholder fits the classes: `-1` beside `1` alone, `-` beside `+`, `NA` beside `EU`."""
    if _MISSING_NUMBERS.fullmatch(placeholder):
        return len(classes) < 2 or any(re.fullmatch(r"-[\d.]+|\+1", name) for name in classes)
    if placeholder.casefold() == "na":
        return all(name.isalpha() and name[0].isupper() for name in classes) and max(map(len, classes), default=0) == 2
    return placeholder in ("-", "?", ".") and any(not any(map(str.isalnum, name)) for name in classes)


def _could_be_a_placeholder(label: str) -> bool:
    words = words_of(label)
    is_spreadsheet_error = bool(re.fullmatch(r"#[A-Z/0]+[!?]", label))  # such as #REF! or #DIV/0!
    return is_spreadsheet_error or "".join(words) in _AMBIGUOUS or bool(_UNLABELED.intersection(words))


def _refuse_multiple_labels(classes: set[str], origin: Path) -> None:
    """Refuse a label such as `dog;house`, which comes from a multi-label dataset."""

    def members_of(label: str) -> list[str]:
        return [member for text in _LABEL_SEPARATORS.split(label) if (member := text.strip(" []()'\"").casefold())]

    single_labels = {members[0] for label in classes if len(members := members_of(label)) == 1}
    uses = Counter(member for label in classes for member in set(members_of(label)))
    for label in sorted(classes):
        members = members_of(label)
        joins_classes = any(
            len(words) > 1 and single_labels.issuperset(words) for words in (members, label.casefold().split())
        )
        # No class name has `;`, `|` or a leading `[`, so here it is enough that one member is also used elsewhere.
        is_list = re.search(r"[;|]|^\[", label) and len(members) > 1 and any(uses[member] > 1 for member in members)
        if joins_classes or is_list:
            raise SemAlignError(
                f"In {origin}, '{label}' looks like several labels, but an image can have only one.\n"
                "Keep one of them. If it is a class of its own, add DATASET.LITERAL_LABELS True."
            )
