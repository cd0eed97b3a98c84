"""The statistics of a table's cell. The seed is the unit: targets are fixed, not drawn."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from scipy import stats

from semalign.study import paper
from semalign.study.results import Column

BASELINE = "FixMatch"
CONFIDENCE = 0.95


@dataclass(frozen=True)
class Summary:
    seeds: int  # that have every target
    planned_seeds: int
    mean: float | None = None
    deviation: float | None = None
    paper: float | None = None
    difference: float | None = None  # from the baseline, on the seeds that both have
    margin: float | None = None  # half the difference's confidence interval

    @property
    def gap(self) -> float | None:
        return None if self.mean is None or self.paper is None else self.mean - self.paper


def summarize(row: str, columns: Sequence[Column], targets: Sequence[str] = ()) -> Summary:
    """A row's figures in a column, or in the average of several."""
    ours, baseline = (_seed_means(name, columns, targets) for name in (row, BASELINE))
    differences = [ours[seed] - baseline[seed] for seed in ours if seed in baseline and row != BASELINE]
    printed = [paper.ACCURACY.get((row, column.dataset, column.num_labeled)) for column in columns]
    is_in_the_paper = all(printed) and not targets and all(column.is_the_papers_task for column in columns)
    return Summary(
        seeds=len(ours),
        planned_seeds=len({seed for column in columns for seed in column.seeds}),
        mean=statistics.fmean(ours.values()) if ours else None,
        deviation=statistics.pstdev(ours.values()) if len(ours) > 1 else None,  # as Dassl's parser takes it
        paper=statistics.fmean(filter(None, printed)) if is_in_the_paper else None,
        difference=statistics.fmean(differences) if differences else None,
        margin=_margin(differences) if len(differences) > 1 else None,
    )


def _seed_means(row: str, columns: Sequence[Column], targets: Sequence[str]) -> dict[int, float]:
    means = [column.seed_means(row, targets) for column in columns]
    shared = [seed for seed in means[0] if all(seed in each for each in means)]
    return {seed: statistics.fmean(each[seed] for each in means) for seed in shared}


def _margin(differences: Sequence[float]) -> float:
    return float(stats.t.ppf((1 + CONFIDENCE) / 2, len(differences) - 1) * stats.sem(differences))
