"""What the name of a class, a folder or a cell means, as people write it."""

import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import Literal, NamedTuple

from semalign.errors import SemAlignError

DECIMAL = re.compile(r"-?\d{1,15}([.,]\d+|([.,]\d+)?[eE][+-]\d\d)")
# Words in the names of folders whose files go with the images, but are not to be classified.
COMPANIONS = {"mask", "masks", "seg", "segmentation", "segmentations", "annotations", "ann", "labels", "gt", "truth"}
COMPANIONS |= {"groundtruth", "depth", "thumbnails", "thumbs", "thumbnail", "previews", "overlays"}

SplitName = Literal["train", "val", "test"]
_PARTS: dict[str, SplitName] = {
    **dict.fromkeys(["train", "training", "trainset"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "validate", "valset", "dev"], "val"),
    **dict.fromkeys(["test", "testing", "testset", "eval", "evaluation", "holdout", "heldout"], "test"),
}
# A part's name run together with another word, as in `publictest` or `testA`.
_COMPOUND_PART = re.compile(r"(?:public|private|ood|id)?(train|val|valid|test)(?:[ab]|data|images|imgs|set)?")
_RESERVED = {"query", "gallery", "submission", "reserved", "unseen", "ood", "tests", "trainval"}
_FILLERS = {"image", "images", "img", "imgs", "photos", "pictures", "pics", "data", "dataset", "set", "pool", "split"}
_UNLABELED = {"unlabeled", "unlabelled", "unlabel", "nolabel", "nolabels", "notlabeled", "notlabelled", "unannotated"}
_MISSING = {"na", "nan", "nat", "null", "notavailable", "tbd", "todo"}
_MISSING_NUMBERS = re.compile(r"-(1|100|99+)")
_DOUBTFUL = {"none", "nil", "unknown", "unk", "missing", "undefined", "unassigned", "unclassified", "unsorted"}
_JOINERS = re.compile(r"\s+and\s+|[;|,+&/]")
_LITERALLY = "add DATASET.LITERAL_LABELS True"


class ImageEntry(NamedTuple):
    """An image, as a folder or a table describes it."""

    path: str
    class_name: str  # empty: unlabeled
    domain: str
    split_name: SplitName | None = None  # where the data comes divided
    group: str = ""  # such as a patient, whose images stay on one side of every split; empty: none
    possible_groups: tuple[str, ...] = ()  # from columns that divide nothing here, but may name a stored run's groups


def clean_name(text: str) -> str:
    """One spelling of a name: macOS decomposes accents, and spreadsheets pad cells."""
    return " ".join(unicodedata.normalize("NFC", text).split())


def caseless(text: str) -> str:
    """For comparing paths, which a table may spell with another case or form of accent than the disk."""
    return unicodedata.normalize("NFC", text).casefold()


def whole_number(name: str) -> str:
    """`7` for `7.0` or `7.0e+00`, as spreadsheets save it; empty for any other text."""
    if DECIMAL.fullmatch(name) and (number := float(name.replace(",", "."))).is_integer():
        return str(int(number))
    return ""


def words_of(name: str) -> list[str]:
    """`imagePath_2` is image and path."""
    spaced = re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z])", " ", unicodedata.normalize("NFKC", name))
    return re.findall(r"[^\W\d_]+", spaced.casefold())


def split_named(name: str) -> SplitName | None:
    """`Training`, `val2017` and `test_set` name parts; `train_station` does not."""
    words = [word for word in words_of(name) if word not in _FILLERS]
    return _PARTS.get(words[0]) if len(words) == 1 else None


def split_mentioned(name: str) -> SplitName | None:
    """Also `seg_train`, which names a part only beside `seg_test`."""
    return next((_PARTS[word] for word in words_of(name) if word in _PARTS), None)


def splits_mentioned(name: str) -> set[SplitName]:
    """Every part that a name speaks of, in any spelling: `publictest`, `held-out`, `train+val`."""
    words = words_of(name)
    words += [first + "out" for first, second in itertools.pairwise(words) if second == "out"]
    words += [match[1] for word in words if (match := _COMPOUND_PART.fullmatch(word))]
    return {_PARTS[word] for word in words if word in _PARTS}


def says_reserved(name: str) -> bool:
    """Whether a folder or a file of this name may hold images for scoring."""
    return bool(splits_mentioned(name) - {"train"} or _RESERVED.intersection(words_of(name)))


def could_mean_unknown(name: str) -> bool:
    return name.casefold() in _DOUBTFUL


def says_unlabeled(name: str) -> bool:
    return "".join(word for word in words_of(name) if word not in _FILLERS) in _UNLABELED


def missing_labels(labels: Collection[str], where: Path) -> set[str]:
    """Those of a dataset's labels that stand for none. One that could be a class, or several, is refused."""
    missing = {label for label in labels if is_blank(label)}
    classes = set(labels) - missing
    for label in sorted(set(labels) - {""}):
        if _could_be_a_class(label, classes) if label in missing else _could_be_none(label):
            raise SemAlignError(
                f"{where}: is '{label}' a class? If so, {_LITERALLY}; if not, leave it blank or call it 'unlabeled'."
            )
    _refuse_combinations(classes, where)
    return missing


def check_spellings(names: Collection[str], kind: str, where: Path, *, only_case: bool = False) -> None:
    seen: dict[str, str] = {}
    for name in sorted(names):
        plain = name.casefold()
        if not only_case:
            plain = re.sub(r"^0+(?=\d+$)", "", unicodedata.normalize("NFKC", plain).rstrip("."))
        if (other := seen.setdefault(plain, name)) != name:
            raise SemAlignError(f"{where} has {kind} '{other}' and '{name}'. Spell them alike, or rename one.")


def is_blank(label: str) -> bool:
    """Whether a cell is empty, or holds a stand-in for nothing, such as `n/a`, `?` or `-1`."""
    letters = "".join(char for char in label.casefold() if char.isalnum())
    is_a_mark = not label.strip("-–—?._ ") or label == r"\N"
    is_a_word = letters in _MISSING and not label.endswith("+")  # Na+ is an ion
    return is_a_mark or is_a_word or says_unlabeled(label) or bool(_MISSING_NUMBERS.fullmatch(label))


def _could_be_a_class(label: str, classes: Collection[str]) -> bool:
    """Judged by its company: -1 beside 1 alone, - beside +, NA beside EU."""
    if _MISSING_NUMBERS.fullmatch(label):
        return len(classes) < 2 or any(re.fullmatch(r"-[\d.]+|\+1", name) for name in classes)
    if label.casefold() == "na":
        return all(name.isalpha() and name[0].isupper() for name in classes) and max(map(len, classes), default=0) == 2
    return label in ("-", "?", ".") and any(not any(map(str.isalnum, name)) for name in classes)


def _could_be_none(label: str) -> bool:
    words = words_of(label)
    is_a_spreadsheet_error = bool(re.fullmatch(r"#[A-Z/0]+[!?]", label))
    return is_a_spreadsheet_error or "".join(words) in _DOUBTFUL or bool(_UNLABELED.intersection(words))


def _refuse_combinations(classes: set[str], where: Path) -> None:
    def members(label: str) -> list[str]:
        return [member for text in _JOINERS.split(label) if (member := text.strip(" []()'\"").casefold())]

    alone = {each[0] for label in classes if len(each := members(label)) == 1}
    uses = Counter(member for label in classes for member in set(members(label)))
    for label in sorted(classes):
        each = members(label)
        is_joined = any(len(words) > 1 and alone.issuperset(words) for words in (each, label.casefold().split()))
        # Nobody puts these in one name, so a single member that is also used elsewhere is enough.
        is_listed = re.search(r"[;|]|^\[", label) and len(each) > 1 and any(uses[member] > 1 for member in each)
        if is_joined or is_listed:
            raise SemAlignError(
                f"{where}: '{label}' is several labels, but an image takes one. Choose one; if it is a class of its "
                f"own, {_LITERALLY}."
            )
