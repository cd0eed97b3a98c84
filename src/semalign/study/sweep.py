"""A sweep's folder: which runs it plans, and which of them are done."""

import logging
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock
from yacs.config import CfgNode

from semalign.config.keys import FIT
from semalign.config.tree import Settings
from semalign.data.dataset import Dataset
from semalign.data.readers import Reader
from semalign.data.request import DataRequest
from semalign.engine.choices import decided
from semalign.engine.configure import run_config
from semalign.engine.training import check_settings
from semalign.errors import SemAlignError
from semalign.fitting.config import earlier_fit, fit_config, setup_of_fit
from semalign.log import only_from
from semalign.runs.earlier_run import EarlierRun
from semalign.runs.folder import RunFolder, read_result
from semalign.runs.scored_images import scored_on
from semalign.study.cache_size import cached_parts
from semalign.study.grid import Run
from semalign.study.plan import Plan, Planned, PlannedRun, read_plan, write_plan


class Sweep:
    """Building one checks every run's settings, so that a typing slip does not surface on the third day."""

    def __init__(self, runs: Sequence[Run], folder: Path, engine: str = "auto") -> None:
        self.runs, self.folder, self._engine = runs, folder, engine
        self._plan = Plan()
        self._begun: dict[Path, CfgNode] = {}
        self._cached_parts: dict[Hashable, int] = {}
        self.wants_gpu = False
        with only_from(logging.WARNING):
            self.states = {run.folder: self._check(run) for run in runs}

    @property
    def unfinished(self) -> list[Run]:
        return [run for run in self.runs if self.states[run.folder] != "finished"]

    @property
    def cache_bytes(self) -> int:
        """Of the benchmarks' decoded images, whether or not they are there already."""
        return sum(self._cached_parts.values())

    def arguments(self, run: Run) -> list[str]:
        """For `semalign train`."""
        pairs = [word for key, value in run.settings.items() for word in (key, str(value))]
        return ["--engine", self._engine, "--output-dir", str(self.folder / run.folder), *pairs]

    def check_images(self, read: Reader) -> None:
        """Hold each begun run to its images, as `train` does. A result that no longer stands is to be scored again."""
        last: tuple[str, Dataset] | None = None
        # Runs on one split follow each other, so it is read once.
        for data, folder in sorted((f"{cfg.DATASET}{cfg.SEED}", folder) for folder, cfg in self._begun.items()):
            cfg, earlier = self._begun[folder], EarlierRun(self.folder / folder)
            with _naming(folder), only_from(logging.ERROR):
                last = last if last and last[0] == data else (data, read(cfg))
            dataset = earlier.find_images(last[1], DataRequest.from_config(cfg))
            was_scored_on = earlier.folder.scored_on()
            if self.states[folder] != "finished" or was_scored_on == scored_on(dataset, cfg.TEST.SPLIT):
                continue
            if earlier.folder.checkpoint().exists():
                self.states[folder] = "to score"
            elif was_scored_on:  # else nothing shows a change, and deleting checkpoints must not cost a sweep
                raise SemAlignError(
                    f"{earlier.folder.path} was scored on other images, and has no checkpoint to score again.\n"
                    "Delete its result.json to train it again, or choose another --output-dir."
                )

    def record_plan(self) -> None:
        """Lets a report count the runs that are missing."""
        self.folder.mkdir(parents=True, exist_ok=True)
        with FileLock(self.folder / ".lock"):
            write_plan(self.folder, read_plan(self.folder) | self._plan)

    def _check(self, run: Run) -> str:
        folder = RunFolder(self.folder / run.folder)
        with _naming(run.folder):
            cfg = _checked_config(run.settings | {"OUTPUT_DIR": folder.path})
        self._plan.places.add(Planned(cfg.DATASET.NAME, cfg.DATASET.NUM_LABELED, cfg.DATASET.TARGET_DOMAINS, cfg.SEED))
        self._plan.runs[run.folder.as_posix()] = PlannedRun(cfg.DATASET.TARGET_DOMAINS, cfg.SEED, run.point)
        self._cached_parts |= cached_parts(cfg) if cfg.TRAINER.NAME != FIT else {}
        self.wants_gpu |= cfg.USE_CUDA
        if folder.record.exists():
            self._begun[run.folder] = cfg
        if folder.result.exists() and read_result(folder.result):
            return "finished"
        return "started" if folder.record.exists() else "new"


def _checked_config(settings: Settings) -> CfgNode:
    if settings["TRAINER.NAME"] != FIT:
        check_settings(cfg := run_config(settings))
        return cfg
    cfg = fit_config(settings)
    if earlier := earlier_fit(cfg.OUTPUT_DIR):
        earlier.check_settings(setup_of_fit(decided(cfg, {"INPUT.VALUE_RANGE": ()})))
    return cfg


@contextmanager
def _naming(folder: Path) -> Iterator[None]:
    try:
        yield
    except SemAlignError as error:
        raise SemAlignError(str(error) if str(folder) in str(error) else f"{folder}: {error}") from None
