"""sweep.json: the datasets, label budgets, targets, seeds and runs that a sweep has set out to run."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from semalign.errors import SemAlignError
from semalign.utils import limits
from semalign.utils.files import FORMATS, check_format, read_json, write_json

PLAN_FILE = "sweep.json"


class Planned(NamedTuple):
    dataset: str
    num_labeled: int
    targets: tuple[str, ...]
    seed: int


class PlannedRun(NamedTuple):
    targets: tuple[str, ...]
    seed: int
    point: str  # its values of the varied keys


@dataclass(frozen=True)
class Plan:
    places: set[Planned] = field(default_factory=set)
    runs: dict[str, PlannedRun] = field(default_factory=dict)  # by their folder, below the sweep's

    def __or__(self, other: "Plan") -> "Plan":
        return Plan(self.places | other.places, self.runs | other.runs)


def read_plan(folder: Path) -> Plan:
    path = folder / PLAN_FILE
    if not path.exists():
        return Plan()
    content = read_json(path, limits.LIST_BYTES)
    check_format("sweep", content.get("format"), path)
    try:
        places = {Planned(name, labels, tuple(targets), seed) for name, labels, targets, seed in content["planned"]}
        runs = {run: PlannedRun(tuple(targets), *rest) for run, (targets, *rest) in content.get("runs", {}).items()}
    except (KeyError, TypeError, ValueError, AttributeError):
        raise SemAlignError(f"{path} is damaged. Delete it; the sweep writes it again.") from None
    return Plan(places, runs)


def write_plan(folder: Path, plan: Plan) -> None:
    content = {"format": FORMATS["sweep"], "planned": sorted(plan.places), "runs": plan.runs}
    write_json(folder / PLAN_FILE, content, indent=None)
