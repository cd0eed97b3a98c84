"""Model selection: choose the best hyperparameters of each method, separately for each target and seed.

The rule "val" is training-domain validation, as in DomainBed: the best mean accuracy on the validation images of the
source domains. Unlike DomainBed's, it looks only at the last step of each run. The rule "oracle" takes the best
accuracy on the whole target domain, which is optimistic.
"""

import statistics
from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from semalign.config.keys import role_of
from semalign.config.option import Role
from semalign.errors import SemAlignError
from semalign.reports.load import PAPER_VALUE, TARGET_ACCURACY, ReportedRun, describe_settings, differing_keys
from semalign.runs.sweep_plan import PlannedRun

# The values of `--select`, with the words that each adds to the titles of the tables.
RULES = {"val": "selected on the sources", "oracle": "selected on the target (oracle)"}


@dataclass(frozen=True)
class Pick:
    """The run that model selection chose for one method, target and seed.

    Attributes:
        result: The chosen run. Its `settings` omit the hyperparameters that were selected, so that a method's picks
            form one row.
        point: The chosen values of those hyperparameters, as in "OPTIM.LR 0.01".
        score: The accuracy that it was chosen by, in percent.
        num_candidates: The number of runs that it was chosen from, itself included.
        missing_points: The hyperparameter values that were tried for another target or seed but not for this one,
            unless a sweep's plan left them out on purpose.
    """

    result: ReportedRun
    point: str
    score: float
    num_candidates: int
    missing_points: list[str]


def select_models(
    runs: Sequence[ReportedRun],
    rule: str,
    by: Collection[str],
    planned: dict[Path, PlannedRun],
    *,
    is_finished: bool,
) -> list[Pick]:
    """Choose the best run of each method for each target and seed. In a tie the last point wins, as in DomainBed.

    Runs are never compared across datasets, backbones, image sizes or precisions, nor if their images or labels differ.
    A training budget, such as the number of epochs, can be selected. The chosen run then lists every budget that was
    tried, so two methods share a table's column only if they had the same ones to choose from.

    Args:
        runs: The candidates.
        rule: "val" for training-domain validation, or "oracle" for the best accuracy on the target.
        by: Further config keys that must not be chosen, because each of their values has its own column.
        planned: The runs that sweeps have planned, by absolute folder. Their order breaks ties.
        is_finished: Whether all planned runs have finished. Until then, a method counts as having every budget that
            any method on its task has, since it may yet get them.

    Returns:
        One pick for each task, method, target and seed.

    Raises:
        SemAlignError: If a run lacks the accuracy that the rule needs, or two candidates have the same settings.
    """
    order = {folder: index for index, folder in enumerate(planned)}
    runs_by_task: dict[Hashable, dict[Hashable, list[ReportedRun]]] = defaultdict(lambda: defaultdict(list))
    for run in sorted(runs, key=lambda run: order.get(run.run_folder, -1)):
        runs_by_task[_task_key(run, by)][_method_key(run)].append(run)
    picks = []
    for runs_by_method in runs_by_task.values():
        task_runs = [run for method_runs in runs_by_method.values() for run in method_runs]
        for method_runs in runs_by_method.values():
            budgets = _budgets_on_offer(method_runs if is_finished else task_runs)
            picks += _select_for_method(method_runs, rule, planned, budgets)
    return picks


def _task_key(run: ReportedRun, by: Collection[str]) -> Hashable:
    """Return a key that is equal for runs with the same data and the same settings that selection must not choose."""
    fixed = [
        (key, value)
        for key, value in run.settings.items()
        if key in by or role_of(key) not in (Role.METHOD, Role.BUDGET, Role.ROW)
    ]
    return run.dataset, run.image_folder, run.classes, run.num_labeled, run.variant, *sorted(fixed)


def _method_key(run: ReportedRun) -> Hashable:
    """Return a key that is equal for the runs of one task that will share a row."""
    row_settings = {key: value for key, value in run.settings.items() if role_of(key) is Role.ROW}
    return run.label, *sorted((run.file_digests | row_settings).items())


def _budgets_on_offer(runs: list[ReportedRun]) -> dict[str, str]:
    """Describe the values of each training budget that varies among the runs, as in "selected from 20 and 40"."""
    return {
        key: f"selected from {' and '.join(sorted({run.settings.get(key, PAPER_VALUE) for run in runs}))}"
        for key in differing_keys(runs)
        if role_of(key) is Role.BUDGET
    }


def _select_for_method(
    runs: list[ReportedRun], rule: str, planned: dict[Path, PlannedRun], budgets: dict[str, str]
) -> list[Pick]:
    """Choose among the runs of one method on one task, for each target, choice of sources and seed."""
    varied_keys = differing_keys(runs)
    unplanned_points = {describe_settings(run, varied_keys) for run in runs if run.run_folder not in planned}
    groups: dict[Hashable, list[ReportedRun]] = defaultdict(list)
    for run in runs:
        groups[run.targets, run.sources, run.seed].append(run)
    picks = []
    for candidates in groups.values():
        run_by_point: dict[str, ReportedRun] = {}
        for run in candidates:
            first = run_by_point.setdefault(describe_settings(run, varied_keys), run)
            if first is not run:
                raise SemAlignError(
                    f"{first.path} and {run.path} are the same run of {run.label}. Report only one of them."
                )
        best = max(reversed(candidates), key=lambda run: _selection_score(run, rule))
        planned_point = planned[best.run_folder].point if best.run_folder in planned else ""
        settings = {key: value for key, value in best.settings.items() if key not in varied_keys} | budgets
        picks.append(
            Pick(
                result=replace(best, settings=settings),
                point=planned_point or describe_settings(best, varied_keys),
                score=_selection_score(best, rule),
                num_candidates=len(candidates),
                missing_points=sorted(unplanned_points - run_by_point.keys()),
            )
        )
    return picks


def _selection_score(run: ReportedRun, rule: str) -> float:
    if run.measure != TARGET_ACCURACY:
        raise SemAlignError(
            f"{run.path} was not evaluated on a target domain, so it would be selected and reported by the same "
            "accuracy.\nReport it without --select, or run it with a target domain."
        )
    if rule == "oracle":
        return run.accuracy
    if not run.val_accuracies:
        raise SemAlignError(
            f"--select val needs the validation accuracy on each source domain, which {run.path} does not have.\n"
            "Train it again with validation images, or report it without --select val."
        )
    return statistics.fmean(run.val_accuracies)
