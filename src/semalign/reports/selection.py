"""Choosing among a method's settings, for each target and seed: on the sources' held-out labels, or on the target."""

import statistics
from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from semalign.config.keys import role_of
from semalign.config.option import Role
from semalign.errors import SemAlignError
from semalign.reports.load import PAPERS, TARGET, ReportedRun, describe, differing_keys
from semalign.runs.sweep_plan import PlannedRun

RULES = {"val": "selected on the sources", "oracle": "selected on the target (oracle)"}


@dataclass(frozen=True)
class Pick:
    result: ReportedRun  # without the settings that were chosen among
    point: str  # those settings
    score: float
    rivals: int  # the points that it was chosen from, itself included
    lacking: list[str]  # points that its method has for another target or seed, and that no sweep accounts for


def select(
    results: Sequence[ReportedRun],
    rule: str,
    by: Collection[str],
    planned: dict[Path, PlannedRun],
    *,
    is_finished: bool,
) -> list[Pick]:
    """Of equal points the last wins, as in DomainBed.

    The task (data, backbone, size, precision) and the keys in `by` are never chosen, nor is a key that gives a row
    other images or labels. A budget, such as the number of epochs, stays in each pick's settings as the values that
    were on offer. So methods share a column only if they had the same choices, or may yet have them since a sweep is
    not finished.
    """
    order = {folder: place for place, folder in enumerate(planned)}
    tasks: dict[Hashable, dict[Hashable, list[ReportedRun]]] = defaultdict(lambda: defaultdict(list))
    for result in sorted(results, key=lambda result: order.get(result.run_folder, -1)):
        fixed = {key: value for key, value in result.settings.items() if _is_fixed(key, by)}
        task = result.dataset, result.folder, result.classes, result.num_labeled, result.origin, *sorted(fixed.items())
        marks = {key: value for key, value in result.settings.items() if role_of(key) is Role.ROW}
        tasks[task][result.label, *sorted((result.files | marks).items())].append(result)
    picks = []
    for families in tasks.values():
        everyone = [result for family in families.values() for result in family]
        for family in families.values():
            picks += _picks(family, rule, planned, _budgets_on_offer(family if is_finished else everyone))
    return picks


def _is_fixed(key: str, by: Collection[str]) -> bool:
    return key in by or role_of(key) not in (Role.METHOD, Role.BUDGET, Role.ROW)


def _budgets_on_offer(results: list[ReportedRun]) -> dict[str, str]:
    return {
        key: f"selected from {' and '.join(sorted({result.settings.get(key, PAPERS) for result in results}))}"
        for key in differing_keys(results)
        if role_of(key) is Role.BUDGET
    }


def _picks(
    family: list[ReportedRun], rule: str, planned: dict[Path, PlannedRun], budgets: dict[str, str]
) -> list[Pick]:
    keys, places, picks = differing_keys(family), defaultdict(list), []
    for result in family:
        places[result.targets, result.sources, result.seed].append(result)
    unplanned = {describe(result, keys) for result in family if result.run_folder not in planned}
    for rivals in places.values():
        if len(points := {describe(result, keys) for result in rivals}) < len(rivals):
            raise SemAlignError(f"{rivals[0].path} and its rivals include one run twice. Report one of them.")
        best = max(reversed(rivals), key=lambda result: _score(result, rule))
        point = planned[best.run_folder].point if best.run_folder in planned else ""
        chosen = replace(
            best, settings={key: value for key, value in best.settings.items() if key not in keys} | budgets
        )
        picks.append(
            Pick(chosen, point or describe(best, keys), _score(best, rule), len(rivals), sorted(unplanned - points))
        )
    return picks


def _score(result: ReportedRun, rule: str) -> float:
    if result.measure != TARGET:
        raise SemAlignError(f"{result.path} has no target to report, so its score would be the one that chose it.")
    if rule == "oracle":
        return result.accuracy
    if not result.held_out_accuracies:
        raise SemAlignError(f"{result.path} has no held-out accuracy for each source. Run it with held-out images.")
    return statistics.fmean(result.held_out_accuracies)
