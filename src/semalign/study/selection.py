"""Choosing among a method's settings, for each target and seed: on the sources' held-out labels, or on the target."""

import statistics
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from semalign.errors import SemAlignError
from semalign.study.plan import PlannedRun
from semalign.study.result_files import TARGET, Result, describe, differing_keys

RULES = {"val": "selected on the sources", "oracle": "selected on the target (oracle)"}


@dataclass(frozen=True)
class Pick:
    result: Result  # without the settings that were chosen among
    point: str  # those settings
    score: float
    rivals: int  # the points that it was chosen from, itself included
    lacking: list[str]  # points that its method has for another target or seed, and that no sweep accounts for


def select(results: Sequence[Result], rule: str, by: Collection[str], planned: dict[Path, PlannedRun]) -> list[Pick]:
    """The data, the precision and the keys in `by` are never chosen. Of equal points the last wins, as in DomainBed."""
    order = {folder: place for place, folder in enumerate(planned)}
    families = defaultdict(list)
    for result in sorted(results, key=lambda result: order.get(result.run_folder, -1)):
        fixed = {key: value for key, value in result.settings.items() if _is_fixed(key, by)}
        task = result.dataset, result.folder, result.num_labeled, result.origin, *sorted(fixed.items())
        families[result.label, task, *sorted(result.files.items())].append(result)
    return [pick for family in families.values() for pick in _picks(family, rule, planned)]


def _is_fixed(key: str, by: Collection[str]) -> bool:
    return key in by or key.startswith(("DATASET.", "TEST.")) or key == "TRAIN.PRECISION"


def _picks(family: list[Result], rule: str, planned: dict[Path, PlannedRun]) -> list[Pick]:
    keys, places, picks = differing_keys(family), defaultdict(list), []
    for result in family:
        places[result.targets, result.sources, result.seed].append(result)
    unplanned = {describe(result, keys) for result in family if result.run_folder not in planned}
    for rivals in places.values():
        if len(points := {describe(result, keys) for result in rivals}) < len(rivals):
            raise SemAlignError(f"{rivals[0].path} and its rivals include one run twice. Report one of them.")
        best = max(reversed(rivals), key=lambda result: _score(result, rule))
        point = planned[best.run_folder].point if best.run_folder in planned else ""
        chosen = replace(best, settings={key: value for key, value in best.settings.items() if key not in keys})
        picks.append(
            Pick(chosen, point or describe(best, keys), _score(best, rule), len(rivals), sorted(unplanned - points))
        )
    return picks


def _score(result: Result, rule: str) -> float:
    if result.measure != TARGET:
        raise SemAlignError(f"{result.path} has no target to report, so its score would be the one that chose it.")
    if rule == "oracle":
        return result.accuracy
    if not result.held_out_accuracies:
        raise SemAlignError(f"{result.path} has no held-out accuracy for each source. Run it with held-out images.")
    return statistics.fmean(result.held_out_accuracies)
