"""sweep.json: the datasets, label budgets, targets and seeds that a sweep has set out to run."""

from pathlib import Path
from typing import NamedTuple

from semalign import limits
from semalign.errors import SemAlignError
from semalign.files import FORMATS, check_format, read_json, write_json

PLAN_FILE = "sweep.json"


class Planned(NamedTuple):
    dataset: str
    num_labeled: int
    targets: tuple[str, ...]
    seed: int


def read_plan(folder: Path) -> set[Planned]:
    path = folder / PLAN_FILE
    if not path.exists():
        return set()
    content = read_json(path, limits.RESULT_BYTES)
    check_format("sweep", content.get("format"), path)
    try:
        return {Planned(dataset, labels, tuple(targets), seed) for dataset, labels, targets, seed in content["planned"]}
    except (KeyError, TypeError, ValueError):
        raise SemAlignError(f"{path} is damaged. Delete it; the sweep writes it again.") from None


def write_plan(folder: Path, planned: set[Planned]) -> None:
    write_json(folder / PLAN_FILE, {"format": FORMATS["sweep"], "planned": sorted(planned)}, indent=None)
