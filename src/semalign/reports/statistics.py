"""The statistics of a table's cell. The seed is the unit: targets are fixed, not drawn."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from scipy import stats

from semalign.errors import SemAlignError, join_names
from semalign.reports import paper
from semalign.reports.columns import Column

DEFAULT_BASELINE = "FixMatch"
CONFIDENCE = 0.95


@dataclass(frozen=True)
class Gain:
    """Over the baseline, on the seeds that both rows have on every target."""

    difference: float
    margin: float | None  # half its confidence interval
    paired_seeds: int
    least: float  # of any two runs with the same target and seed
    greatest: float


@dataclass(frozen=True)
class Summary:
    seeds: int  # that have every target
    planned_seeds: int
    mean: float | None = None
    deviation: float | None = None
    paper: float | None = None
    gain: Gain | None = None

    @property
    def gap(self) -> float | None:
        return None if self.mean is None or self.paper is None else self.mean - self.paper


def choose_baseline(columns: Sequence[Column], name: str | None) -> str:
    """A row, named as a table shows it. The usual one may be absent."""
    rows = sorted({row for column in columns for row in column.rows})
    if name is None:
        return DEFAULT_BASELINE
    if name not in rows and name.removesuffix("†") not in rows:
        raise SemAlignError(f"No row is named {name!r}. --baseline takes one of: {join_names(map(repr, rows), 20)}.")
    return name if name in rows else name.removesuffix("†")


def summarize(
    row: str, columns: Sequence[Column], targets: Sequence[str] = (), baseline: str = DEFAULT_BASELINE
) -> Summary:
    """A row's figures in a column, or in the average of several."""
    means = pooled_means(row, columns, targets)
    printed = [paper.ACCURACY.get((row, column.dataset, column.num_labeled)) for column in columns]
    is_in_the_paper = all(printed) and not targets and all(column.is_the_papers_task for column in columns)
    return Summary(
        seeds=len(means),
        planned_seeds=len({seed for column in columns for seed in column.seeds}),
        mean=statistics.fmean(means.values()) if means else None,
        deviation=statistics.pstdev(means.values()) if len(means) > 1 else None,  # as Dassl's parser takes it
        paper=statistics.fmean(filter(None, printed)) if is_in_the_paper else None,
        gain=_gain(row, baseline, columns, targets) if row != baseline else None,
    )


def _gain(row: str, baseline: str, columns: Sequence[Column], targets: Sequence[str]) -> Gain | None:
    ours, theirs = (pooled_means(name, columns, targets) for name in (row, baseline))
    by_seed = {seed: ours[seed] - theirs[seed] for seed in ours if seed in theirs}
    if not by_seed:
        return None
    by_run = [
        column.rows[row][target, seed].accuracy - column.rows[baseline][target, seed].accuracy
        for column in columns
        for target in targets or column.targets
        for seed in by_seed
    ]
    differences = list(by_seed.values())
    margin = _margin(differences) if len(differences) > 1 else None
    return Gain(statistics.fmean(differences), margin, len(differences), min(by_run), max(by_run))


def pooled_means(
    row: str, columns: Sequence[Column], targets: Sequence[str] = (), weights: Sequence[int] | None = None
) -> dict[int, float]:
    """Each seed's mean across the columns, for the seeds that all of them have."""
    means = [column.seed_means(row, targets) for column in columns]
    shared = [seed for seed in means[0] if all(seed in each for each in means)]
    return {seed: statistics.fmean([each[seed] for each in means], weights) for seed in shared}


def _margin(differences: Sequence[float]) -> float:
    return float(stats.t.ppf((1 + CONFIDENCE) / 2, len(differences) - 1) * stats.sem(differences))
