"""From a sweep's YAML file to its runs. docs/reproducing.md describes the file."""

import hashlib
import itertools
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from semalign import limits
from semalign.config.keys import FIT, SHARED_OPTIONS
from semalign.config.option import Option, typed
from semalign.config.tree import Settings, find_config, flatten, read_settings, without_the_papers_network
from semalign.data.benchmarks import BENCHMARKS, dataset_config
from semalign.errors import SemAlignError, unknown
from semalign.files import read_yaml

T = TypeVar("T")

_LISTS = {
    "datasets": Option((), "benchmarks' keys, or dataset config files"),
    "labels_per_class": Option((), "for each source domain", item=int, minimum=1),
    "targets": Option((), "empty is every domain of a benchmark"),
    "seeds": Option((1,), "each decides a split", item=int, minimum=0),
}
_ROW_KEYS = ("trainer", "label", "config", "settings")
_COORDINATES = {
    "SEED": "seeds",
    "DATASET.TARGET_DOMAINS": "targets",
    "TRAINER.NAME": "trainers",
    "OUTPUT_DIR": "output-dir",
}
_BUDGET = "DATASET.NUM_LABELED"
_SOURCES = "DATASET.SOURCE_DOMAINS"


@dataclass(frozen=True)
class Run:
    folder: Path  # below the sweep's own
    settings: Settings


@dataclass(frozen=True)
class Row:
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


@dataclass(frozen=True)
class Task:
    """A dataset, with one label budget and one target."""

    dataset: str
    dataset_settings: Settings
    num_labeled: int | None
    target: str  # empty: none


@dataclass(frozen=True)
class Grid:
    trainers: list[Row]
    datasets: Sequence[str]
    labels_per_class: Sequence[int]
    targets: Sequence[str]
    seeds: Sequence[int]
    settings: Settings
    varied: dict[str, list[Any]]

    def narrowed(self, **wanted: Sequence[Any] | None) -> "Grid":
        """With only the wanted trainers, datasets, labels_per_class, targets and seeds."""
        datasets = _keep("dataset", self.datasets, wanted.get("datasets"))
        domains = self.targets or [domain for name in datasets for domain in _domains(_dataset_settings(name))]
        return replace(
            self,
            trainers=_keep("trainer", self.trainers, wanted.get("trainers"), lambda row: row.label or row.trainer),
            datasets=datasets,
            labels_per_class=_keep("label budget", self.labels_per_class, wanted.get("labels_per_class")),
            targets=_keep("target", list(dict.fromkeys(domains)), wanted.get("targets")),
            seeds=_keep("seed", self.seeds, wanted.get("seeds")),
        )

    def runs(self, overrides: Settings) -> list[Run]:
        """Seed by seed, so that a sweep which is cut short leaves whole seeds."""
        _refuse_coordinates(overrides, "the command line")
        varied = {key: values for key, values in self.varied.items() if key not in overrides}
        tasks = list(self._tasks(overrides))
        count = len(self.seeds) * len(tasks) * len(self.trainers) * math.prod(map(len, varied.values()))
        if not 0 < count <= limits.SWEEP_RUNS:
            raise SemAlignError(f"The sweep has {count:,} runs; it must have from 1 to {limits.SWEEP_RUNS:,}.")
        points = [dict(zip(varied, values, strict=True)) for values in itertools.product(*varied.values())]
        runs: dict[str, Run] = {}
        for seed, task, row, point in itertools.product(self.seeds, tasks, self.trainers, points):
            settings = self._settings_of(task, row, point | overrides, seed)
            folder = self._folder_of(task, row, point, settings)
            key = str(folder).casefold()  # some file systems ignore case
            if key in runs:
                raise SemAlignError(f"The sweep has {folder} twice. Remove one, or give each trainer a `label`.")
            runs[key] = Run(folder, settings)
        return list(runs.values())

    def _settings_of(self, task: Task, row: Row, last: Settings, seed: int) -> Settings:
        """From the most general to the most particular."""
        dataset = without_the_papers_network(task.dataset_settings) if row.trainer == FIT else task.dataset_settings
        settings = dataset | row.config | self.settings | row.settings
        if task.num_labeled is not None:
            settings[_BUDGET] = task.num_labeled
        settings["DATASET.TARGET_DOMAINS"] = [task.target] if task.target else []
        settings = self._without_other_files_keys(settings | last, row)
        settings |= {"TRAINER.NAME": row.trainer, "SEED": seed}
        if row.label:
            settings["LABEL"] = row.label
        return settings

    def _folder_of(self, task: Task, row: Row, point: Settings, settings: Settings) -> Path:
        """Such as pacs/nlab210/SemAlign,LR=0.01/photo/seed1. `point` has the run's values of the varied keys."""
        variant = [f"{key.rpartition('.')[2]}={typed(value)}" for key, value in point.items() if key != _BUDGET]
        levels = [
            Path(task.dataset).stem,
            f"nlab{typed(settings.get(_BUDGET, -1))}",
            ",".join([row.label or self._name_of(row), *variant]),
            task.target or "no_target",
            f"seed{settings['SEED']}",
        ]
        return Path(*map(_as_folder_name, levels))

    def _name_of(self, row: Row) -> str:
        """Its class, and its file too where another row's class has that name."""
        namesakes = {each.trainer for each in self.trainers if not each.label and each.class_name == row.class_name}
        if row.origin and len(namesakes) > 1:
            return f"{row.class_name}_{Path(row.origin).stem}"
        return row.class_name

    def _without_other_files_keys(self, settings: Settings, row: Row) -> Settings:
        """Only its own runs load a `FILE.py:Name` trainer, so the others would not know its keys."""
        others = {each.class_name for each in self.trainers if each.origin.endswith(".py")} - {row.class_name}
        nodes = tuple(f"TRAINER.{name.upper()}." for name in others)
        return {key: value for key, value in settings.items() if not key.startswith(nodes)}

    def _tasks(self, overrides: Settings) -> Iterator[Task]:
        for name in self.datasets:
            dataset = _dataset_settings(name)
            for num_labeled in self._budgets(name, dataset, self.settings | overrides):
                for target in self._targets(dataset):
                    yield Task(name, dataset, num_labeled, target)

    def _budgets(self, name: str, dataset: Settings, given: Settings) -> Sequence[int | None]:
        """The labels in all, for each of `labels_per_class`. None leaves the number to the settings."""
        if not self.labels_per_class or _BUDGET in given or _BUDGET in self.varied:
            return [None]
        benchmark = BENCHMARKS.get(dataset.get("DATASET.NAME", ""))
        if benchmark is None:
            raise SemAlignError(f"labels_per_class is for the benchmarks. For {name}, put {_BUDGET} under `grid`.")
        named_sources = SHARED_OPTIONS[_SOURCES].parse(_SOURCES, given.get(_SOURCES, ()))
        sources = len(named_sources) or len(benchmark.domains) - 1
        return [each * benchmark.num_classes * sources for each in self.labels_per_class]

    def _targets(self, dataset: Settings) -> Sequence[str]:
        if domains := _domains(dataset):
            return [domain for domain in domains if domain in self.targets or not self.targets]
        return self.targets or [""]


def read_grid(name: str | Path) -> Grid:
    path = find_config(name)
    content = read_yaml(path, only_text=True)
    try:
        _refuse_other_keys(content, ["trainers", *_LISTS, "settings", "grid"])
        lists = {key: option.parse(key, content.get(key, option.default)) for key, option in _LISTS.items()}
        rows = [_read_row(entry) for entry in _as_list(content.get("trainers") or [])]
        varied = {key: _as_list(values) for key, values in _read_section(content, "grid").items()}
        for key, values in {"trainers": rows, "datasets": lists["datasets"], "seeds": lists["seeds"], **varied}.items():
            if not values:
                raise SemAlignError(f"`{key}` needs at least one entry.")
        domains = [_domains(_dataset_settings(name)) for name in lists["datasets"]]
        if all(domains):
            _keep("target", [domain for each in domains for domain in each], lists["targets"])
        return Grid(rows, **lists, settings=_read_section(content, "settings"), varied=varied)
    except SemAlignError as error:
        raise SemAlignError(f"{path}: {error}") from None


def _read_row(entry: Any) -> Row:
    entry = entry if isinstance(entry, dict) else {"trainer": entry}
    _refuse_other_keys(entry, _ROW_KEYS)
    trainer, label, config = (Option("", "").parse(key, entry.get(key, "")) for key in _ROW_KEYS[:3])
    if not trainer:
        raise SemAlignError(f"The entry {entry} of `trainers` needs a `trainer`.")
    return Row(trainer, label, read_settings(config) if config else {}, _read_section(entry, "settings"))


def _read_section(content: Mapping[str, Any], name: str) -> Settings:
    section = content.get(name) or {}
    if not isinstance(section, dict):
        raise SemAlignError(f"`{name}` must hold `KEY: value` lines.")
    _refuse_coordinates(flatten(section), f"`{name}`")
    return flatten(section)


def _refuse_other_keys(content: Mapping[Any, Any], known: Sequence[str]) -> None:
    for key in content:
        if key not in known:
            raise unknown("entry", str(key), known)


def _refuse_coordinates(settings: Settings, where: str) -> None:
    for key, flag in _COORDINATES.items():
        if key in settings:
            raise SemAlignError(f"The sweep sets {key} for each run, so {where} cannot. Use --{flag}.")


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _dataset_settings(name: str) -> Settings:
    return read_settings(dataset_config(name))


def _domains(dataset: Settings) -> Sequence[str]:
    """A benchmark's domains; those of any other dataset are not known without its images."""
    benchmark = BENCHMARKS.get(dataset.get("DATASET.NAME", ""))
    return benchmark.domains if benchmark else ()


def _keep(kind: str, entries: Sequence[T], wanted: Sequence[Any] | None, name_of: Callable[[T], str] = str) -> list[T]:
    names, wanted = list(dict.fromkeys(map(name_of, entries))), [str(name) for name in wanted or ()]
    for name in wanted:
        if name not in names:
            raise unknown(f"{kind} of this sweep", name, names)
    return [entry for entry in entries if not wanted or name_of(entry) in wanted]


def _as_folder_name(text: str) -> str:
    name = re.sub(r"[^\w+=,.-]+", "_", text.replace(" + ", "+").replace(", ", " ")).strip("._")
    return name if 0 < len(name.encode()) <= 120 else name[:24] + hashlib.sha256(text.encode()).hexdigest()[:12]
