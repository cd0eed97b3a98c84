"""The tasks of a sweep on one dataset: each label budget, target and choice of sources.

A sweep's runs: every trainer, on every task, at every point, with every seed.
"""

import hashlib
import itertools
import logging
import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from semalign.config.config import Settings
from semalign.config.dassl_keys import DASSL_BENCHMARK_NAMES
from semalign.config.files import read_dataset_settings, read_settings
from semalign.config.keys import FIT, FOLDER, SHARED_OPTIONS, role_of, short_key
from semalign.config.option import Role, parse_scalar
from semalign.data.benchmarks import BENCHMARKS, dataset_config
from semalign.data.folder.contents import read_contents
from semalign.data.registry import total_labels
from semalign.data.request import DataRequest
from semalign.errors import SemAlignError, unknown_name
from semalign.fitting.config import FIT_COMMAND_OPTIONS
from semalign.methods import find_method
from semalign.setup.resolve import build_config, translator_for
from semalign.utils import limits
from semalign.utils.log import log_level

BUDGET, SOURCES, TARGETS = "DATASET.NUM_LABELED", "DATASET.SOURCE_DOMAINS", "DATASET.TARGET_DOMAINS"

SourceChoice = int | Sequence[str]  # every choice of so many, or these

T = TypeVar("T")

_COORDINATES = {
    "SEED": "seeds",
    "DATASET.TARGET_DOMAINS": "targets",
    "TRAINER.NAME": "trainers",
    "OUTPUT_DIR": "output-dir",
}


@dataclass(frozen=True)
class Task:
    dataset: str
    dataset_settings: Settings
    fits_settings: Settings  # those of them that hold for a fit
    num_labeled: int | None  # None leaves it to the settings
    target: str  # empty: none
    sources: tuple[str, ...]  # empty: all the others


def benchmarks_domains(name: str) -> Sequence[str]:
    """Those of any other dataset are not known without its images."""
    kind = str(read_settings(dataset_config(name)).get("DATASET.NAME", ""))
    benchmark = BENCHMARKS.get(DASSL_BENCHMARK_NAMES.get(kind, kind))
    return benchmark.domains if benchmark else ()


def tasks_of(
    name: str, given: Settings, labels_per_class: Sequence[int], targets: Sequence[str], sources: Sequence[SourceChoice]
) -> Iterator[Task]:
    """`given` has the settings that reach every run. A folder is read only where the sweep does not say enough."""
    dataset, of_fits = read_settings(dataset_config(name)), read_dataset_settings(dataset_config(name))
    data = {key: value for key, value in (dataset | given).items() if key.startswith("DATASET.")}
    kind, domains = data.get("DATASET.NAME"), benchmarks_domains(name)
    if not domains and kind != FOLDER and (labels_per_class or sources):
        raise SemAlignError(f"labels_per_class and sources are for the benchmarks and for folders, not for {name}.")
    if domains:
        if not (targets := [domain for domain in domains if domain in targets or not targets]):
            return  # they are another benchmark's
    elif kind == FOLDER and (sources or (data.get("DATASET.PROTOCOL") == "paper" and not targets)):
        with log_level(logging.ERROR):
            domains = read_contents(DataRequest.from_config(build_config(data))).domains
        named_sources = SHARED_OPTIONS[SOURCES].parse(SOURCES, data.get(SOURCES, ()))
        if data.get("DATASET.PROTOCOL") == "paper" and len(domains) > 1:
            targets = targets or [domain for domain in domains if domain not in named_sources]
    places = [(target, chosen) for target in targets or [""] for chosen in _choices(sources, domains, target)]
    cells = {place: _cells(data, *place) for place in places} if labels_per_class else {}
    for per_class, place in itertools.product(labels_per_class or [0], places):
        yield Task(name, dataset, of_fits, per_class * cells[place] if per_class else None, *place)


def _cells(data: Settings, target: str, sources: tuple[str, ...]) -> int:
    """The labels that one for each class and source comes to. For a folder, that takes reading it."""
    domains = {TARGETS: [target] if target else []} | ({SOURCES: sources} if sources else {})
    return total_labels(build_config(data | domains), 1)


def _choices(sources: Sequence[SourceChoice], domains: Sequence[str], target: str) -> list[tuple[str, ...]]:
    others, found = [domain for domain in domains if domain != target], list[tuple[str, ...]]()
    for choice in sources:
        if isinstance(choice, int):
            if choice > len(others):
                raise SemAlignError(f"`sources` asks for {choice}, but there are {len(others)} beside the target.")
            found += itertools.combinations(others, choice)
        elif strangers := [name for name in choice if name not in domains]:
            raise unknown_name("domain", strangers[0], domains)
        elif target not in choice:
            found.append(tuple(domain for domain in others if domain in choice))
    return list(dict.fromkeys(() if len(each) == len(others) else each for each in found)) if sources else [()]


@dataclass(frozen=True)
class SweepRun:
    folder: Path  # below the sweep's own
    settings: Settings
    point: str  # its values of the varied keys


@dataclass(frozen=True)
class TrainerEntry:
    """A trainer with settings of its own."""

    trainer: str
    label: str
    config: Settings
    settings: Settings

    @property
    def origin(self) -> str:
        """What stands before the colon of `FILE.py:Name` or `dassl:NAME`."""
        return self.trainer.rpartition(":")[0]

    @property
    def class_name(self) -> str:
        return self.trainer.rpartition(":")[2]

    def reads(self, key: str) -> bool:
        if self.trainer == FIT:
            return key in FIT_COMMAND_OPTIONS
        translator = translator_for(find_method(self.trainer))
        return translator.in_our_node(key) in translator.options


@dataclass(frozen=True)
class Grid:
    trainers: list[TrainerEntry]
    datasets: Sequence[str]
    labels_per_class: Sequence[int]
    targets: Sequence[str]
    sources: Sequence[SourceChoice]
    seeds: Sequence[int]
    settings: Settings
    varied: dict[str, list[Any]]
    drawn: list[Settings]

    def narrowed(self, **wanted: Sequence[Any] | None) -> "Grid":
        """With only the wanted trainers, datasets, labels_per_class, targets and seeds."""
        datasets = _keep("dataset", self.datasets, wanted.get("datasets"))
        targets = wanted.get("targets") or self.targets
        if self.targets or (targets and all(map(benchmarks_domains, datasets))):
            domains = self.targets or [domain for name in datasets for domain in benchmarks_domains(name)]
            targets = _keep("target", list(dict.fromkeys(domains)), targets)
        return replace(
            self,
            trainers=_keep("trainer", self.trainers, wanted.get("trainers"), lambda row: row.label or row.trainer),
            datasets=datasets,
            labels_per_class=_keep("label budget", self.labels_per_class, wanted.get("labels_per_class")),
            targets=targets,
            seeds=_keep("seed", self.seeds, wanted.get("seeds")),
        )

    def runs(self, overrides: Settings) -> list[SweepRun]:
        """Seed by seed, so that a sweep which is cut short leaves whole seeds."""
        refuse_coordinates(overrides, "the command line")
        varied = {key: values for key, values in self.varied.items() if key not in overrides}
        tasks = list(self._tasks(overrides))
        sizes = [self.seeds, tasks, self.trainers, self.drawn, *varied.values()]
        if not 0 < (count := math.prod(map(len, sizes))) <= limits.SWEEP_RUNS:
            raise SemAlignError(f"The sweep has {count:,} runs; it must have from 1 to {limits.SWEEP_RUNS:,}.")
        entries = [(row, point) for row in self.trainers for point in self._points_of(row, varied, overrides)]
        runs: dict[str, SweepRun] = {}
        for seed, task, (row, point) in itertools.product(self.seeds, tasks, entries):
            settings = self._settings_of(task, row, point | overrides, seed)
            values = [
                f"{key.rpartition('.')[2]}={parse_scalar(value)}" for key, value in point.items() if key != BUDGET
            ]
            folder = self._folder_of(task, row, values, settings)
            key = str(folder).casefold()  # some file systems ignore case
            if key in runs:
                raise SemAlignError(f"The sweep has {folder} twice. Remove one, or give each trainer a `label`.")
            runs[key] = SweepRun(folder, settings, _in_words(point))
        return list(runs.values())

    def _points_of(self, row: TrainerEntry, varied: dict[str, list[Any]], overrides: Settings) -> list[Settings]:
        """Without the keys that only other rows read, over which it would do the same run again and again."""
        keys = [key for key in [*varied, *self.drawn[0]] if key not in overrides]
        keys = [key for key in keys if row.reads(key) or not any(other.reads(key) for other in self.trainers)]
        grid = (dict(zip(varied, values, strict=True)) for values in itertools.product(*varied.values()))
        points = ({key: (fixed | drawn)[key] for key in keys} for fixed in grid for drawn in self.drawn)
        return list({repr(point): point for point in points}.values())

    def _settings_of(self, task: Task, row: TrainerEntry, last: Settings, seed: int) -> Settings:
        """From the most general to the most particular."""
        settings = (
            (task.fits_settings if row.trainer == FIT else task.dataset_settings)
            | row.config
            | self.settings
            | row.settings
        )
        if task.num_labeled is not None:
            settings[BUDGET] = task.num_labeled
        if task.sources:
            settings[SOURCES] = list(task.sources)
        settings["DATASET.TARGET_DOMAINS"] = [task.target] if task.target else []
        settings = self._without_other_files_keys(settings | last, row)
        settings |= {"TRAINER.NAME": row.trainer, "SEED": seed}
        if row.label:
            settings["LABEL"] = row.label
        return settings

    def _folder_of(self, task: Task, row: TrainerEntry, values: list[str], settings: Settings) -> Path:
        """Such as pacs/nlab210/SemAlign,LR=0.01/photo/seed1."""
        levels = [
            Path(task.dataset).stem,
            f"nlab{parse_scalar(settings.get(BUDGET, -1))}",
            ",".join([row.label or self._name_of(row), *values]),
            (task.target or "no_target") + (f" from {'+'.join(task.sources)}" if task.sources else ""),
            f"seed{settings['SEED']}",
        ]
        return Path(*map(_as_folder_name, levels))

    def _name_of(self, row: TrainerEntry) -> str:
        """Its class, and its file too where another row's class has that name."""
        namesakes = {each.trainer for each in self.trainers if not each.label and each.class_name == row.class_name}
        if row.origin and len(namesakes) > 1:
            return f"{row.class_name}_{Path(row.origin).stem}"
        return row.class_name

    def _without_other_files_keys(self, settings: Settings, row: TrainerEntry) -> Settings:
        """Only its own runs load a `FILE.py:Name` trainer, so the others would not know its keys."""
        others = {each.class_name for each in self.trainers if each.origin.endswith(".py")} - {row.class_name}
        nodes = tuple(f"TRAINER.{name.upper()}." for name in others)
        return {key: value for key, value in settings.items() if not key.startswith(nodes)}

    def _tasks(self, overrides: Settings) -> Iterator[Task]:
        given = self.settings | overrides
        budgets = () if BUDGET in given or BUDGET in self.varied else self.labels_per_class
        for name in self.datasets:
            yield from tasks_of(name, given, budgets, self.targets, () if SOURCES in overrides else self.sources)


def refuse_coordinates(settings: Settings, where: str) -> None:
    for key, flag in _COORDINATES.items():
        if key in settings:
            raise SemAlignError(f"The sweep sets {key} for each run, so {where} cannot. Use --{flag}.")


def _keep(kind: str, entries: Sequence[T], wanted: Sequence[Any] | None, name_of: Callable[[T], str] = str) -> list[T]:
    names, wanted = list(dict.fromkeys(map(name_of, entries))), [str(name) for name in wanted or ()]
    for name in wanted:
        if name not in names:
            raise unknown_name(f"{kind} of this sweep", name, names)
    return [entry for entry in entries if not wanted or name_of(entry) in wanted]


def _in_words(point: Settings) -> str:
    """What a selection may choose, and so without the keys of the data."""
    keys = [key for key in point if not key.startswith("DATASET.") and role_of(key) is not Role.ROW]
    return ", ".join(f"{short_key(key)} {parse_scalar(point[key])}" for key in keys)


def _as_folder_name(text: str) -> str:
    name = re.sub(r"[^\w+=,.-]+", "_", text.replace(" + ", "+").replace(", ", " ")).strip("._")
    return name if 0 < len(name.encode()) <= 120 else name[:24] + hashlib.sha256(text.encode()).hexdigest()[:12]
