"""The statistics of a table's cell: mean, standard deviation, and a paired t confidence interval against a baseline.

The seed is the unit of replication. Target domains are fixed and not sampled, so each seed's accuracies are first
averaged across the targets, and all statistics are then taken over the seeds.
"""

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
class PairedDifference:
    """A row's accuracy minus the baseline's, in percentage points, over the seeds that both have for every target.

    Attributes:
        mean: The mean difference over those seeds.
        margin: Half the width of the paired t confidence interval around `mean`, at the level `CONFIDENCE`. None if
            there is only one seed.
        num_seeds: The number of paired seeds.
        min: The smallest difference between two runs with the same target and seed.
        max: The largest such difference.
    """

    mean: float
    margin: float | None
    num_seeds: int
    min: float
    max: float


@dataclass(frozen=True)
class Summary:
    """The statistics of one cell of a table. Accuracies are in percent.

    Attributes:
        num_seeds: The number of seeds that have finished on every target. Only these are counted.
        num_planned_seeds: The number of seeds that any row has, or that a sweep has planned.
        mean: The mean over seeds of each seed's mean accuracy across targets. None if no seed is complete.
        std: The population standard deviation of those per-seed means. None with fewer than two seeds.
        paper_accuracy: The accuracy that the SemAlign paper reports for this cell, if it reports one.
        difference: The paired difference from the baseline. None for the baseline itself, or if no seed is paired.
    """

    num_seeds: int
    num_planned_seeds: int
    mean: float | None = None
    std: float | None = None
    paper_accuracy: float | None = None
    difference: PairedDifference | None = None

    @property
    def gap_to_paper(self) -> float | None:
        """The mean minus the paper's accuracy, or None if either is missing."""
        return None if self.mean is None or self.paper_accuracy is None else self.mean - self.paper_accuracy


def summarize(
    row: str, columns: Sequence[Column], targets: Sequence[str] = (), baseline: str = DEFAULT_BASELINE
) -> Summary:
    """Compute the statistics of a row in one column, or in the average of several columns.

    Args:
        row: The row's name.
        columns: One column, or several to average with equal weights.
        targets: The targets to average over. Empty means all of each column's, and only then is the paper's accuracy
            filled in.
        baseline: The row to take the paired difference from. It need not exist.

    Returns:
        The cell's statistics. Those that cannot be computed are None.
    """
    means = pooled_seed_means(row, columns, targets)
    published = [paper.ACCURACY.get((row, column.dataset, column.num_labeled)) for column in columns]
    is_in_paper = all(published) and not targets and all(column.matches_paper_task for column in columns)
    return Summary(
        num_seeds=len(means),
        num_planned_seeds=len({seed for column in columns for seed in column.seeds}),
        mean=statistics.fmean(means.values()) if means else None,
        std=statistics.pstdev(means.values()) if len(means) > 1 else None,  # the population's, as in Dassl's parser
        paper_accuracy=statistics.fmean(filter(None, published)) if is_in_paper else None,
        difference=_paired_difference(row, baseline, columns, targets) if row != baseline else None,
    )


def pooled_seed_means(
    row: str, columns: Sequence[Column], targets: Sequence[str] = (), weights: Sequence[int] | None = None
) -> dict[int, float]:
    """Return a row's mean accuracy across columns, for each seed that is complete in all of them.

    Args:
        row: The row's name.
        columns: The columns to average.
        targets: The targets to average over within each column. Empty means all of them.
        weights: The weight of each column. None weights them equally.
    """
    by_column = [column.seed_means(row, targets) for column in columns]
    seeds = [seed for seed in by_column[0] if all(seed in means for means in by_column)]
    return {seed: statistics.fmean([means[seed] for means in by_column], weights) for seed in seeds}


def choose_baseline(columns: Sequence[Column], name: str | None) -> str:
    """Return the name of the row that paired differences are taken from.

    Args:
        columns: The report's columns.
        name: The row as a table shows it, with or without its "†". None means `DEFAULT_BASELINE`, which need not be
            among the rows.

    Raises:
        SemAlignError: If no row has that name.
    """
    if name is None:
        return DEFAULT_BASELINE
    rows = sorted({row for column in columns for row in column.rows})
    for spelling in (name, name.removesuffix("†")):
        if spelling in rows:
            return spelling
    raise SemAlignError(f"No row is named {name!r}. --baseline takes one of: {join_names(map(repr, rows), 20)}.")


def _paired_difference(
    row: str, baseline: str, columns: Sequence[Column], targets: Sequence[str]
) -> PairedDifference | None:
    row_means = pooled_seed_means(row, columns, targets)
    baseline_means = pooled_seed_means(baseline, columns, targets)
    seeds = [seed for seed in row_means if seed in baseline_means]
    if not seeds:
        return None
    by_seed = [row_means[seed] - baseline_means[seed] for seed in seeds]
    by_run = [
        column.rows[row][target, seed].accuracy - column.rows[baseline][target, seed].accuracy
        for column in columns
        for target in targets or column.targets
        for seed in seeds
    ]
    return PairedDifference(
        mean=statistics.fmean(by_seed),
        margin=_t_interval_margin(by_seed) if len(seeds) > 1 else None,
        num_seeds=len(seeds),
        min=min(by_run),
        max=max(by_run),
    )


def _t_interval_margin(differences: Sequence[float]) -> float:
    """Return half the width of Student's t confidence interval for the mean of paired differences."""
    return float(stats.t.ppf((1 + CONFIDENCE) / 2, len(differences) - 1) * stats.sem(differences))
