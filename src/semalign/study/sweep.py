"""A sweep's folder: which runs it plans, and which of them are done."""

from collections.abc import Sequence
from pathlib import Path

from filelock import FileLock

from semalign.config.load import build_config
from semalign.engine.identity import settings_identity
from semalign.engine.run_folder import RunFolder, read_result
from semalign.errors import SemAlignError
from semalign.log import warnings_only
from semalign.study.grid import Run
from semalign.study.plan import Planned, read_plan, write_plan


class Sweep:
    """Building one checks every run's settings, so that a typing slip does not surface on the third day."""

    def __init__(self, runs: Sequence[Run], folder: Path, engine: str = "auto") -> None:
        self.runs, self.folder, self._engine = runs, folder, engine
        self._planned: set[Planned] = set()
        with warnings_only():
            self.states = {run.folder: self._check(run) for run in runs}

    @property
    def unfinished(self) -> list[Run]:
        return [run for run in self.runs if self.states[run.folder] != "finished"]

    def arguments(self, run: Run) -> list[str]:
        """For `semalign train`."""
        pairs = [word for key, value in run.settings.items() for word in (key, str(value))]
        return ["--engine", self._engine, "--output-dir", str(self.folder / run.folder), *pairs]

    def record_plan(self) -> None:
        """Lets a report count the runs that are missing."""
        self.folder.mkdir(parents=True, exist_ok=True)
        with FileLock(self.folder / ".lock"):
            write_plan(self.folder, read_plan(self.folder) | self._planned)

    def _check(self, run: Run) -> str:
        try:
            cfg = build_config(run.settings)
        except SemAlignError as error:
            raise SemAlignError(f"{run.folder}: {error}") from None
        self._planned.add(Planned(cfg.DATASET.NAME, cfg.DATASET.NUM_LABELED, cfg.DATASET.TARGET_DOMAINS, cfg.SEED))
        folder = RunFolder(self.folder / run.folder)
        if folder.record.exists():
            folder.check_same_run(settings_identity(cfg))
        if folder.result.exists() and read_result(folder.result):
            return "finished"
        return "started" if folder.record.exists() else "new"
