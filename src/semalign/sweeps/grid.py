"""Expand a sweep into its runs: every trainer, on every task, at every hyperparameter point, with every seed.

A task is one dataset with one label budget, one target domain and one choice of source domains. A point is one
combination of values for the config keys that the sweep varies, by grid search, random search or both.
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
from semalign.errors import SemAlignError, count_of, unknown_name
from semalign.fitting.config import FIT_COMMAND_OPTIONS
from semalign.methods import find_method
from semalign.setup.resolve import build_config, translator_for
from semalign.utils import limits
from semalign.utils.log import log_level

# An entry of a sweep's `sources`: a number N for every combination of N source domains, or the domains by name.
SourceChoice = int | Sequence[str]

_T = TypeVar("_T")

_NUM_LABELED = "DATASET.NUM_LABELED"
_SOURCES = "DATASET.SOURCE_DOMAINS"
_TARGETS = "DATASET.TARGET_DOMAINS"
# The keys that the sweep itself sets for each run, with the flag of `semalign sweep` that controls each.
_PER_RUN_KEYS = {"SEED": "--seeds", _TARGETS: "--targets", "TRAINER.NAME": "--trainers", "OUTPUT_DIR": "--output-dir"}
_MAX_FOLDER_NAME_BYTES = 120


@dataclass(frozen=True)
class SweepRun:
    """One training run of a sweep.

    Attributes:
        folder: The run folder, relative to the sweep's folder.
        settings: Every setting that the sweep gives the run.
        point: The run's values of the varied hyperparameters, as in "OPTIM.LR 0.01". Empty if none is varied.
    """

    folder: Path
    settings: Settings
    point: str


@dataclass(frozen=True)
class TrainerEntry:
    """One entry of a sweep's `trainers`, which becomes a row of the report.

    Attributes:
        trainer: The trainer, as `--trainer` takes it: a name, `FILE.py:Name` or `dassl:NAME`.
        label: The row's name in the report. Empty for the trainer's own name.
        config: The settings in the entry's config file. The sweep's `settings` override them.
        settings: The entry's own settings. They override the sweep's.
    """

    trainer: str
    label: str
    config: Settings
    settings: Settings

    @property
    def prefix(self) -> str:
        """The text before the colon of `FILE.py:Name` or `dassl:NAME`, or "" for a plain name."""
        return self.trainer.rpartition(":")[0]

    @property
    def class_name(self) -> str:
        """The trainer's name without any `FILE.py:` or `dassl:` prefix."""
        return self.trainer.rpartition(":")[2]

    def reads(self, key: str) -> bool:
        """Return whether `key` is one of this trainer's config keys."""
        if self.trainer == FIT:
            return key in FIT_COMMAND_OPTIONS
        translator = translator_for(find_method(self.trainer))
        return translator.in_trainer_node(key) in translator.options


@dataclass(frozen=True)
class _Task:
    """One dataset with one label budget, one target domain and one choice of source domains."""

    dataset: str
    dataset_settings: Settings
    fit_settings: Settings  # the subset of `dataset_settings` that applies to the trainer `fit`
    num_labeled: int | None  # None leaves the label budget to the settings
    target: str  # empty if there is no target domain
    sources: tuple[str, ...]  # empty for all domains but the target


@dataclass(frozen=True)
class Grid:
    """The contents of a sweep's YAML file: what the sweep varies, and what it holds fixed.

    Attributes:
        trainers: The trainers to compare, followed by the reference rows.
        datasets: Benchmark names such as "pacs", or dataset config files.
        labels_per_class: The label budgets, in labels per class and source domain. Empty leaves it to the settings.
        targets: The target domains. Empty means each domain in turn (leave-one-domain-out) for a benchmark, or for a
            folder under the paper's protocol, and no target for any other dataset.
        sources: The choices of source domains. Empty means all domains but the target.
        seeds: The seeds. Each also decides which images are labeled.
        settings: The settings that every run gets.
        grid_values: The values of each key of the grid search. Every combination is run.
        random_points: The points of the random search. A sweep without one has a single empty point.
    """

    trainers: list[TrainerEntry]
    datasets: Sequence[str]
    labels_per_class: Sequence[int]
    targets: Sequence[str]
    sources: Sequence[SourceChoice]
    seeds: Sequence[int]
    settings: Settings
    grid_values: dict[str, list[Any]]
    random_points: list[Settings]

    def narrowed(
        self,
        *,
        trainers: Sequence[str] | None = None,
        datasets: Sequence[str] | None = None,
        labels_per_class: Sequence[int] | None = None,
        targets: Sequence[str] | None = None,
        seeds: Sequence[int] | None = None,
    ) -> "Grid":
        """Return a copy of the grid that keeps only the given values. An argument that is left out keeps them all.

        A trainer that has a label is named by that label.

        Raises:
            SemAlignError: If a value is not part of this sweep.
        """
        datasets = _keep("dataset", self.datasets, datasets)
        targets = targets or self.targets
        # Targets can be checked only against the sweep's own list, or against the domains of benchmarks.
        if self.targets or (targets and all(map(benchmark_domains, datasets))):
            domains = self.targets or [domain for name in datasets for domain in benchmark_domains(name)]
            targets = _keep("target", list(dict.fromkeys(domains)), targets)
        return replace(
            self,
            trainers=_keep("trainer", self.trainers, trainers, lambda entry: entry.label or entry.trainer),
            datasets=datasets,
            labels_per_class=_keep("label budget", self.labels_per_class, labels_per_class),
            targets=targets,
            seeds=_keep("seed", self.seeds, seeds),
        )

    def runs(self, overrides: Settings) -> list[SweepRun]:
        """Return every run of the sweep, ordered by seed, so that an interrupted sweep leaves complete seeds.

        Args:
            overrides: Settings from the command line. They reach every run, and a key among them is not varied.

        Raises:
            SemAlignError: If the sweep has no runs or too many, or if two runs would get the same folder.
        """
        refuse_per_run_keys(overrides, "the command line")
        grid_values = {key: values for key, values in self.grid_values.items() if key not in overrides}
        tasks = list(self._tasks(overrides))
        count = math.prod(map(len, [self.seeds, tasks, self.trainers, self.random_points, *grid_values.values()]))
        if not 0 < count <= limits.SWEEP_RUNS:
            raise SemAlignError(f"The sweep has {count:,} runs; it must have from 1 to {limits.SWEEP_RUNS:,}.")
        variants = [(entry, point) for entry in self.trainers for point in self._points(entry, grid_values, overrides)]
        runs: dict[str, SweepRun] = {}
        for seed, task, (entry, point) in itertools.product(self.seeds, tasks, variants):
            settings = self._run_settings(task, entry, point | overrides, seed)
            folder = self._run_folder(task, entry, point, settings)
            key = str(folder).casefold()  # some file systems ignore case
            if key in runs:
                raise SemAlignError(
                    f"The sweep has the run {folder} twice. Remove the repeated value, or give each trainer a `label`."
                )
            runs[key] = SweepRun(folder, settings, _describe_point(point))
        return list(runs.values())

    def _tasks(self, overrides: Settings) -> Iterator[_Task]:
        """Yield the tasks of every dataset. A label budget in the settings replaces `labels_per_class`."""
        shared = self.settings | overrides
        labels_per_class = () if _NUM_LABELED in shared or _NUM_LABELED in self.grid_values else self.labels_per_class
        sources = () if _SOURCES in overrides else self.sources
        for name in self.datasets:
            yield from _dataset_tasks(name, shared, labels_per_class, self.targets, sources)

    def _points(self, entry: TrainerEntry, grid_values: dict[str, list[Any]], overrides: Settings) -> list[Settings]:
        """Return a trainer's points, without the keys that only other trainers read, which would repeat its runs."""
        keys = [key for key in [*grid_values, *self.random_points[0]] if key not in overrides]
        keys = [key for key in keys if entry.reads(key) or not any(other.reads(key) for other in self.trainers)]
        grid = (dict(zip(grid_values, values, strict=True)) for values in itertools.product(*grid_values.values()))
        points = ({key: (fixed | drawn)[key] for key in keys} for fixed in grid for drawn in self.random_points)
        return list({repr(point): point for point in points}.values())

    def _run_settings(self, task: _Task, entry: TrainerEntry, overrides: Settings, seed: int) -> Settings:
        """Merge a run's settings, from the most general to the most specific."""
        dataset_settings = task.fit_settings if entry.trainer == FIT else task.dataset_settings
        settings = dataset_settings | entry.config | self.settings | entry.settings
        if task.num_labeled is not None:
            settings[_NUM_LABELED] = task.num_labeled
        if task.sources:
            settings[_SOURCES] = list(task.sources)
        settings[_TARGETS] = [task.target] if task.target else []
        settings = self._without_keys_of_other_files(settings | overrides, entry)
        settings |= {"TRAINER.NAME": entry.trainer, "SEED": seed}
        if entry.label:
            settings["LABEL"] = entry.label
        return settings

    def _without_keys_of_other_files(self, settings: Settings, entry: TrainerEntry) -> Settings:
        """Drop the keys of other `FILE.py:Name` trainers: this run does not load their files, so would refuse them."""
        others = {other.class_name for other in self.trainers if other.prefix.endswith(".py")} - {entry.class_name}
        nodes = tuple(f"TRAINER.{name.upper()}." for name in others)
        return {key: value for key, value in settings.items() if not key.startswith(nodes)}

    def _run_folder(self, task: _Task, entry: TrainerEntry, point: Settings, settings: Settings) -> Path:
        """Return a run's relative folder, such as pacs/nlab210/SemAlign,LR=0.01/photo/seed1."""
        values = [
            f"{key.rpartition('.')[2]}={parse_scalar(value)}" for key, value in point.items() if key != _NUM_LABELED
        ]
        levels = [
            Path(task.dataset).stem,
            f"nlab{parse_scalar(settings.get(_NUM_LABELED, -1))}",
            ",".join([entry.label or self._unique_name(entry), *values]),
            (task.target or "no_target") + (f" from {'+'.join(task.sources)}" if task.sources else ""),
            f"seed{settings['SEED']}",
        ]
        return Path(*map(_safe_folder_name, levels))

    def _unique_name(self, entry: TrainerEntry) -> str:
        """Return the trainer's class name, followed by its file's name if another trainer has the same class name."""
        same_name = {each.trainer for each in self.trainers if not each.label and each.class_name == entry.class_name}
        if entry.prefix and len(same_name) > 1:
            return f"{entry.class_name}_{Path(entry.prefix).stem}"
        return entry.class_name


def benchmark_domains(dataset: str) -> Sequence[str]:
    """Return the domains of a benchmark, or () for any other dataset, whose domains only its images can tell."""
    name = str(read_settings(dataset_config(dataset)).get("DATASET.NAME", ""))
    benchmark = BENCHMARKS.get(DASSL_BENCHMARK_NAMES.get(name, name))
    return benchmark.domains if benchmark else ()


def refuse_per_run_keys(settings: Settings, where: str) -> None:
    """Raise a `SemAlignError` if `settings` has a key that the sweep sets for each run, such as SEED.

    Args:
        settings: The settings to check.
        where: Where they come from, for the message, as in "the command line".
    """
    for key, flag in _PER_RUN_KEYS.items():
        if key in settings:
            raise SemAlignError(f"The sweep sets {key} for each run, so {where} cannot set it. Use {flag}.")


def _dataset_tasks(
    dataset: str,
    shared: Settings,
    labels_per_class: Sequence[int],
    targets: Sequence[str],
    sources: Sequence[SourceChoice],
) -> Iterator[_Task]:
    """Yield the tasks on one dataset. `shared` holds the settings that reach every run.

    A folder of images is read only if the sweep depends on its domains or classes.
    """
    dataset_settings = read_settings(dataset_config(dataset))
    fit_settings = read_dataset_settings(dataset_config(dataset))
    data = {key: value for key, value in (dataset_settings | shared).items() if key.startswith("DATASET.")}
    is_folder = data.get("DATASET.NAME") == FOLDER
    has_paper_protocol = data.get("DATASET.PROTOCOL") == "paper"
    domains = benchmark_domains(dataset)
    if not domains and not is_folder and (labels_per_class or sources):
        raise SemAlignError(
            f"`labels_per_class` and `sources` work only for the benchmarks and for folders, not for {dataset}. "
            "Remove them from the sweep."
        )
    if domains:
        targets = [domain for domain in domains if domain in targets or not targets]
        if not targets:
            return  # the sweep's targets all belong to another benchmark
    elif is_folder and (sources or (has_paper_protocol and not targets)):
        with log_level(logging.ERROR):
            domains = read_contents(DataRequest.from_config(build_config(data))).domains
        named_sources = SHARED_OPTIONS[_SOURCES].parse(_SOURCES, data.get(_SOURCES, ()))
        if has_paper_protocol and len(domains) > 1 and not targets:
            targets = [domain for domain in domains if domain not in named_sources]
    setups = [(target, chosen) for target in targets or [""] for chosen in _source_choices(sources, domains, target)]
    if not labels_per_class:
        for setup in setups:
            yield _Task(dataset, dataset_settings, fit_settings, None, *setup)
        return
    pair_counts = {setup: _count_class_source_pairs(data, *setup) for setup in setups}
    for per_class, setup in itertools.product(labels_per_class, setups):
        yield _Task(dataset, dataset_settings, fit_settings, per_class * pair_counts[setup], *setup)


def _count_class_source_pairs(data: Settings, target: str, sources: tuple[str, ...]) -> int:
    """Return the label budget at one label per class and source domain. For a folder, this reads the folder."""
    domains = {_TARGETS: [target] if target else []} | ({_SOURCES: sources} if sources else {})
    return total_labels(build_config(data | domains), 1)


def _source_choices(sources: Sequence[SourceChoice], domains: Sequence[str], target: str) -> list[tuple[str, ...]]:
    """Return the distinct sets of source domains for one target. The empty tuple stands for all but the target."""
    if not sources:
        return [()]
    available = [domain for domain in domains if domain != target]
    choices: list[tuple[str, ...]] = []
    for choice in sources:
        if isinstance(choice, int):
            if choice > len(available):
                raise SemAlignError(
                    f"`sources` asks for {count_of(choice, 'source domain')}, but the dataset has only "
                    f"{len(available)} besides the target."
                )
            choices += itertools.combinations(available, choice)
        elif unknown := [name for name in choice if name not in domains]:
            raise unknown_name("domain", unknown[0], domains)
        elif target not in choice:
            choices.append(tuple(domain for domain in available if domain in choice))
    return list(dict.fromkeys(() if len(choice) == len(available) else choice for choice in choices))


def _keep(
    kind: str, entries: Sequence[_T], wanted: Sequence[Any] | None, name_of: Callable[[_T], str] = str
) -> list[_T]:
    """Return the entries that `wanted` names, or all of them if it is empty. `kind` names them in the error."""
    names = list(dict.fromkeys(map(name_of, entries)))
    wanted_names = [str(name) for name in wanted or ()]
    for name in wanted_names:
        if name not in names:
            raise unknown_name(f"{kind} of this sweep", name, names)
    return [entry for entry in entries if not wanted_names or name_of(entry) in wanted_names]


def _describe_point(point: Settings) -> str:
    """Describe the hyperparameters that model selection may choose, which excludes the keys that change the data."""
    keys = [key for key in point if not key.startswith("DATASET.") and role_of(key) is not Role.ROW]
    return ", ".join(f"{short_key(key)} {parse_scalar(point[key])}" for key in keys)


def _safe_folder_name(text: str) -> str:
    """Turn any text into a folder name. One that would be empty or too long ends in a hash of the text."""
    name = re.sub(r"[^\w+=,.-]+", "_", text.replace(" + ", "+").replace(", ", " ")).strip("._")
    if 0 < len(name.encode()) <= _MAX_FOLDER_NAME_BYTES:
        return name
    return name[:24] + hashlib.sha256(text.encode()).hexdigest()[:12]
