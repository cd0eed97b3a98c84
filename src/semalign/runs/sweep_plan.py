"""sweep.json, the list of runs that a sweep plans. A report reads it to name the results that are missing."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from semalign.errors import SemAlignError
from semalign.utils import limits
from semalign.utils.files import FORMATS, check_format, read_json, write_json

PLAN_FILE = "sweep.json"


class PlannedTask(NamedTuple):
    """One combination of dataset, number of labels, target domains and seed that a sweep runs its methods on."""

    dataset: str
    num_labeled: int
    targets: tuple[str, ...]
    seed: int


class PlannedRun(NamedTuple):
    """One run of a sweep."""

    targets: tuple[str, ...]
    seed: int
    point: str  # its values of the keys that the sweep varies, such as "LR=0.01"


@dataclass(frozen=True)
class Plan:
    """The content of sweep.json. `a | b` merges two plans.

    Attributes:
        tasks: The planned combinations of dataset, number of labels, target domains and seed.
        runs: The planned runs, by their folder relative to the sweep's.
    """

    tasks: set[PlannedTask] = field(default_factory=set)
    runs: dict[str, PlannedRun] = field(default_factory=dict)

    def __or__(self, other: "Plan") -> "Plan":
        return Plan(self.tasks | other.tasks, self.runs | other.runs)


def read_plan(folder: Path) -> Plan:
    """Read the plan in a sweep's folder. A folder without a sweep.json gives an empty plan."""
    path = folder / PLAN_FILE
    if not path.exists():
        return Plan()
    content = read_json(path, limits.LIST_BYTES)
    check_format("sweep", content.get("format"), path)
    try:
        tasks = {PlannedTask(name, labels, tuple(targets), seed) for name, labels, targets, seed in content["planned"]}
        runs = {run: PlannedRun(tuple(targets), *rest) for run, (targets, *rest) in content.get("runs", {}).items()}
    except (KeyError, TypeError, ValueError, AttributeError):
        raise SemAlignError(f"{path} is damaged. Delete it; the sweep writes it again.") from None
    return Plan(tasks, runs)


def write_plan(folder: Path, plan: Plan) -> None:
    """Write sweep.json into a sweep's folder."""
    content = {"format": FORMATS["sweep"], "planned": sorted(plan.tasks), "runs": plan.runs}
    write_json(folder / PLAN_FILE, content, indent=None)
