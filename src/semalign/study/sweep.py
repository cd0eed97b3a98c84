"""A sweep's folder: which runs it plans, and which of them are done."""

import logging
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from semalign.config.config import Config
from semalign.config.keys import FIT
from semalign.config.tree import Settings
from semalign.data.dataset import Dataset
from semalign.data.leakage import scored_on
from semalign.data.readers import Reader
from semalign.data.request import DataRequest
from semalign.engine.configure import run_config
from semalign.engine.training import check_settings
from semalign.errors import SemAlignError
from semalign.fitting.config import earlier_fit, fit_config
from semalign.log import only_from
from semalign.runs import resuming
from semalign.runs.run import Run as StoredRun
from semalign.study.cache_size import cached_parts
from semalign.study.grid import Run
from semalign.study.omissions import refuse_omissions
from semalign.study.plan import Plan, Planned, PlannedRun, read_plan, write_plan
from semalign.study.prefetch import fetch_models, models_of


class Sweep:
    """Building one checks every run's settings, so that a typing slip does not surface on the third day."""

    def __init__(self, runs: Sequence[Run], folder: Path, engine: str = "auto") -> None:
        self.runs, self.folder, self._engine = runs, folder, engine
        self._plan = Plan()
        self._configs: dict[Path, Config] = {}
        self._cached_parts: dict[Hashable, int] = {}
        self.wants_gpu = False
        with only_from(logging.ERROR):
            self.states = {run.folder: self._check(run) for run in runs}

    @property
    def unfinished(self) -> list[Run]:
        return [run for run in self.runs if self.states[run.folder] != "finished"]

    @property
    def cache_bytes(self) -> int:
        """Of the benchmarks' decoded images, whether or not they are there already."""
        return sum(self._cached_parts.values())

    @property
    def datasets(self) -> set[str]:
        return {cfg["DATASET.NAME"] for cfg in self._configs.values()}

    def arguments(self, run: Run) -> list[str]:
        """For `semalign train`."""
        pairs = [word for key, value in run.settings.items() for word in (key, str(value))]
        return ["--engine", self._engine, "--output-dir", str(self.folder / run.folder), *pairs]

    def check_images(self, read: Reader) -> None:
        """Hold each begun run to its images, as `train` does. A result that no longer stands is to be scored again."""
        begun = {folder: cfg for folder, cfg in self._configs.items() if self._stored(folder).is_begun}
        last: tuple[str, Dataset] | None = None
        # Runs on one split follow each other, so it is read once.
        for data, folder in sorted((f"{cfg.DATASET}{cfg.SEED} {cfg.first_format}", f) for f, cfg in begun.items()):
            cfg, stored = begun[folder], self._stored(folder)
            with _naming(folder), only_from(logging.ERROR):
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
            with _naming(folder), only_from(logging.ERROR):
                if (data := (cfg.DATASET.NAME, cfg.DATASET.ROOT)) not in class_names:
                    class_names[data] = read(cfg).class_names
                fetch_models(cfg, class_names[data])

    def record_plan(self) -> None:
        """Lets a report count the runs that are missing. Call it under the folder's lock."""
        write_plan(self.folder, read_plan(self.folder) | self._plan)

    def _stored(self, folder: Path) -> StoredRun:
        return StoredRun(self.folder / folder, [self._configs[folder].values])

    def _check(self, run: Run) -> str:
        with _naming(run.folder):
            self._configs[run.folder] = cfg = _checked_config(run.settings | {"OUTPUT_DIR": self.folder / run.folder})
            if (stored := self._stored(run.folder)).is_begun:
                refuse_omissions(stored, cfg, run.settings)
        task = cfg["DATASET.NAME"], cfg["DATASET.NUM_LABELED"], cfg["DATASET.TARGET_DOMAINS"], cfg["SEED"]
        self._plan.places.add(Planned(*task))
        self._plan.runs[run.folder.as_posix()] = PlannedRun(*task[2:], run.point)
        self._cached_parts |= cached_parts(cfg) if cfg["TRAINER.NAME"] != FIT else {}
        self.wants_gpu |= cfg["USE_CUDA"]
        return "finished" if stored.result_json else "started" if stored.is_begun else "new"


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
