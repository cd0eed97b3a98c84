"""A sweep's folder: which runs it plans, and which of them are done.

The settings that a run was given, and that its sweep no longer states.

`train` keeps those. A sweep states the whole experiment, so there a setting that is left out asks for the default.

Fetching the pretrained models of a sweep's runs, before the first of them starts.

How much of the disk a sweep's decoded images will take, known without the images.
"""

import logging
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from semalign.config.config import Config, Origin, Settings
from semalign.config.keys import FIT
from semalign.data.benchmarks import BENCHMARKS
from semalign.data.dataset import Dataset
from semalign.data.leakage import scored_on
from semalign.data.registry import Reader
from semalign.data.request import DataRequest
from semalign.errors import SemAlignError
from semalign.fitting.config import earlier_fit, fit_config
from semalign.fitting.zero_shot import embed_class_names
from semalign.runs import resuming
from semalign.runs.identity import SOURCES, RunRecord, identity_of
from semalign.runs.run import Run
from semalign.runs.sweep_plan import Plan, Planned, PlannedRun, read_plan, write_plan
from semalign.setup.build import build_backbone, build_method
from semalign.setup.resolve import build_config, run_config
from semalign.sweeps.grid import SweepRun
from semalign.training.trainer import check_settings
from semalign.utils.log import log_level
from semalign.utils.seeding import preserve_random_state


class Sweep:
    """Building one checks every run's settings, so that a typing slip does not surface on the third day."""

    def __init__(self, runs: Sequence[SweepRun], folder: Path, engine: str = "auto") -> None:
        self.runs, self.folder, self._engine = runs, folder, engine
        self._plan = Plan()
        self._configs: dict[Path, Config] = {}
        self._cached_parts: dict[Hashable, int] = {}
        self.wants_gpu = False
        with log_level(logging.ERROR):
            self.states = {run.folder: self._check(run) for run in runs}

    @property
    def unfinished(self) -> list[SweepRun]:
        return [run for run in self.runs if self.states[run.folder] != "finished"]

    @property
    def cache_bytes(self) -> int:
        """Of the benchmarks' decoded images, whether or not they are there already."""
        return sum(self._cached_parts.values())

    @property
    def datasets(self) -> set[str]:
        return {cfg["DATASET.NAME"] for cfg in self._configs.values()}

    def arguments(self, run: SweepRun) -> list[str]:
        """For `semalign train`."""
        pairs = [word for key, value in run.settings.items() for word in (key, str(value))]
        return ["--engine", self._engine, "--output-dir", str(self.folder / run.folder), *pairs]

    def check_images(self, read: Reader) -> None:
        """Hold each begun run to its images, as `train` does. A result that no longer stands is to be scored again."""
        begun = {folder: cfg for folder, cfg in self._configs.items() if self._stored(folder).is_started}
        last: tuple[str, Dataset] | None = None
        # Runs on one split follow each other, so it is read once.
        for data, folder in sorted((f"{cfg.DATASET}{cfg.SEED} {cfg.first_format}", f) for f, cfg in begun.items()):
            cfg, stored = begun[folder], self._stored(folder)
            with _naming(folder), log_level(logging.ERROR):
                last = last if last and last[0] == data else (data, read(cfg))
            dataset = resuming.find_images(stored, last[1], DataRequest.from_config(cfg))
            if self.states[folder] != "finished" or stored.scored_on == scored_on(dataset, cfg.TEST.SPLIT):
                continue
            if stored.checkpoint().exists():
                self.states[folder] = "to score"
            elif stored.scored_on:  # else nothing shows a change, and deleting checkpoints must not cost a sweep
                raise SemAlignError(
                    f"{stored.path} was scored on other images, and has no checkpoint to score again.\n"
                    "Delete its result.json to train it again, or choose another --output-dir."
                )

    def fetch_models(self, read: Reader) -> None:
        """Fetch all that the unfinished runs load, or refuse now. The nodes that run them may have no network."""
        first_runs = {models_of(self._configs[run.folder]): run.folder for run in reversed(self.unfinished)}
        class_names: dict[Hashable, list[str]] = {}
        for folder in reversed(first_runs.values()):
            cfg = self._configs[folder]
            with _naming(folder), log_level(logging.ERROR):
                if (data := (cfg.DATASET.NAME, cfg.DATASET.ROOT)) not in class_names:
                    class_names[data] = read(cfg).class_names
                prefetch_models(cfg, class_names[data])

    def record_plan(self) -> None:
        """Lets a report count the runs that are missing. Call it under the folder's lock."""
        write_plan(self.folder, read_plan(self.folder) | self._plan)

    def _stored(self, folder: Path) -> Run:
        return Run(self.folder / folder, [self._configs[folder].values])

    def _check(self, run: SweepRun) -> str:
        with _naming(run.folder):
            self._configs[run.folder] = cfg = _checked_config(run.settings | {"OUTPUT_DIR": self.folder / run.folder})
            if (stored := self._stored(run.folder)).is_started:
                refuse_omissions(stored, cfg, run.settings)
        task = cfg["DATASET.NAME"], cfg["DATASET.NUM_LABELED"], cfg["DATASET.TARGET_DOMAINS"], cfg["SEED"]
        self._plan.places.add(Planned(*task))
        self._plan.runs[run.folder.as_posix()] = PlannedRun(*task[2:], run.point)
        self._cached_parts |= cached_parts(cfg) if cfg["TRAINER.NAME"] != FIT else {}
        self.wants_gpu |= cfg["USE_CUDA"]
        return "finished" if stored.result_json else "started" if stored.is_started else "new"


def _checked_config(settings: Settings) -> Config:
    if settings["TRAINER.NAME"] != FIT:
        check_settings(cfg := run_config(settings))
        return cfg
    cfg = fit_config(settings)
    if (earlier := earlier_fit([settings])) is None:
        return cfg
    resuming.check_settings(earlier, cfg)
    return replace(cfg, first_format=earlier.record.first_format)


@contextmanager
def _naming(folder: Path) -> Iterator[None]:
    try:
        yield
    except SemAlignError as error:
        raise SemAlignError(str(error) if str(folder) in str(error) else f"{folder}: {error}") from None


def refuse_omissions(run: Run, cfg: Config, stated: Settings) -> None:
    """`cfg` has the `stated` settings over the run's own.

    The sweep is compared with itself, with and without the omitted settings. So a default that has changed since the
    run was begun makes no difference.
    """
    omitted = {
        key: cfg[key] for key in cfg.options if cfg.origin(key) is Origin.STORED and _was_chosen(key, cfg, run.record)
    }
    if not omitted:
        return
    former = {key: value for key, value in run.record.former_defaults.items() if key in cfg.options}
    stated = stated | {"DATASET.ROOT": cfg["DATASET.ROOT"], "OUTPUT_DIR": ""}
    then, now = _experiment(former | omitted | stated), _experiment(former | stated)
    keys = sorted((key for key in then if then[key] != now.get(key, then[key])), key=lambda key: key not in omitted)
    if changes := [f"{key} was {then[key]}, now {'not set' if now[key] in ('', ()) else now[key]}" for key in keys]:
        raise SemAlignError(
            f"{run.path} holds a run with other settings: {'; '.join(changes[:8])}.\n"
            "State them in the sweep again, or choose another --output-dir."
        )


def _was_chosen(key: str, cfg: Config, record: RunRecord) -> bool:
    """Earlier formats do not say. There, a value counts as chosen if it is no default of then or of today."""
    if record.first_format > 2:
        return key in record.chosen
    option = cfg.options[key]
    if option.depends_on_data or key == SOURCES:  # the run stored what it had found
        return False
    former = option.parse(key, record.former_defaults.get(key, option.default))
    is_unusual = option.changes_result and not option.is_location and cfg[key] not in (option.default, former)
    return is_unusual or key in record.chosen


def _experiment(settings: Settings) -> Settings:
    """The identity of a new run with these settings, and the keys that say which images it reads."""
    cfg = fit_config(settings) if settings["TRAINER.NAME"] == FIT else build_config(settings)
    of_images = [SOURCES, "DATASET.SPLIT_DIR", *(key for key, option in cfg.options.items() if option.for_folders)]
    return identity_of(cfg) | {key: cfg[key] for key in of_images}


def models_of(cfg: Config) -> Hashable:
    """Equal for runs that load the same models. Numbers, such as rates and seeds, do not decide those."""
    keys = [key for key in cfg.options if key.startswith(("TRAINER.", "MODEL.", "DATASET.NAME"))]
    return tuple((key, cfg[key]) for key in keys if not isinstance(cfg[key], float))


def prefetch_models(cfg: Config, class_names: list[str]) -> None:
    """Build what the run builds. That leaves its weights and its class embeddings in their caches."""
    with preserve_random_state():
        if cfg["TRAINER.NAME"] == FIT:
            build_backbone(cfg)
            embed_class_names(cfg, class_names, [])
        else:
            build_method(cfg, class_names)


def cached_parts(cfg: Config) -> dict[Hashable, int]:
    """Bytes, by what runs must share to share them: a domain is stored once as a source, and once as a target.

    Empty for a folder, whose size only its images tell.
    """
    data, (height, width) = cfg.DATASET, cfg.INPUT.SIZE
    if data.NAME not in BENCHMARKS or not data.CACHE:
        return {}
    benchmark = BENCHMARKS[data.NAME]
    return {
        (data.NAME, domain, domain in data.TARGET_DOMAINS, height, width): images * height * width * 3
        for domain, images in zip(benchmark.domains, benchmark.domain_sizes, strict=True)
        if domain in data.TARGET_DOMAINS or domain in (data.SOURCE_DOMAINS or benchmark.domains)
    }
