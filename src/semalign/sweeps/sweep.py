"""Prepare a sweep before any run starts: validate its runs, find which are finished, and fetch their models."""

import logging
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Literal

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
from semalign.runs.sweep_plan import Plan, PlannedRun, PlannedTask, read_plan, write_plan
from semalign.setup.build import build_backbone, build_method
from semalign.setup.resolve import build_config, run_config
from semalign.sweeps.grid import SweepRun
from semalign.training.trainer import check_settings
from semalign.utils.log import log_level
from semalign.utils.seeding import preserve_random_state

# A run is "to score" if it has finished training but must be evaluated again. See `Sweep.check_images`.
RunState = Literal["new", "started", "finished", "to score"]


class Sweep:
    """The runs of a sweep, validated and matched with what their output folder already holds.

    Creating a sweep validates the settings of every run, so that a typo does not surface on the third day. It writes
    nothing. Before launching, call `check_images`, `fetch_models` and `record_plan`, in that order.

    Args:
        runs: The runs, from `Grid.runs`.
        folder: The sweep's output folder.
        engine: The `--engine` that each run is given.

    Attributes:
        runs: All runs of the sweep, finished or not.
        folder: The sweep's output folder. Each run's folder is relative to it.
        states: The state of each run, by its relative folder.
        wants_gpu: Whether any run has USE_CUDA on.

    Raises:
        SemAlignError: If a run's settings are invalid, or differ from those that it was started with.
    """

    def __init__(self, runs: Sequence[SweepRun], folder: Path, engine: str = "auto") -> None:
        self.runs = runs
        self.folder = folder
        self.states: dict[Path, RunState] = {}
        self.wants_gpu = False
        self._engine = engine
        self._plan = Plan()
        self._configs: dict[Path, Config] = {}
        self._cache_sizes: dict[Hashable, int] = {}
        with log_level(logging.ERROR):
            for run in runs:
                self._add_run(run)

    @property
    def unfinished(self) -> list[SweepRun]:
        """The runs that still need to be launched, in the sweep's order."""
        return [run for run in self.runs if self.states[run.folder] != "finished"]

    @property
    def cache_bytes(self) -> int:
        """The disk space that the benchmarks' decoded images take, whether or not they are cached already."""
        return sum(self._cache_sizes.values())

    @property
    def datasets(self) -> set[str]:
        """The values of DATASET.NAME among the runs."""
        return {cfg["DATASET.NAME"] for cfg in self._configs.values()}

    def arguments(self, run: SweepRun) -> list[str]:
        """Return the arguments of `semalign train` that start or resume a run."""
        pairs = [word for key, value in run.settings.items() for word in (key, str(value))]
        return ["--engine", self._engine, "--output-dir", str(self.folder / run.folder), *pairs]

    def check_images(self, read_dataset: Reader) -> None:
        """Check that each started run still has the same images, as `semalign train` does.

        A finished run becomes "to score" if its evaluation images have changed, or if its result does not record them.

        Args:
            read_dataset: Reads the dataset that a config describes.

        Raises:
            SemAlignError: If a run's training images have changed, or if its evaluation images have changed and it has
                no checkpoint.
        """
        started = {folder: cfg for folder, cfg in self._configs.items() if self._stored_run(folder).is_started}
        # Sorting puts the runs on one split next to each other, so each split is read once.
        by_split = sorted((f"{cfg.DATASET}{cfg.SEED} {cfg.first_format}", folder) for folder, cfg in started.items())
        last_read: dict[str, Dataset] = {}
        for split, folder in by_split:
            cfg = started[folder]
            stored = self._stored_run(folder)
            if split not in last_read:
                with _errors_naming(folder), log_level(logging.ERROR):
                    last_read = {split: read_dataset(cfg)}
            dataset = resuming.restore_dataset(stored, last_read[split], DataRequest.from_config(cfg))
            if self.states[folder] != "finished" or stored.scored_on == scored_on(dataset, cfg.TEST.SPLIT):
                continue
            # A result that records no images and has no checkpoint stands: nothing shows that its images have changed,
            # and deleting checkpoints must not invalidate a sweep.
            if stored.checkpoint().exists():
                self.states[folder] = "to score"
            elif stored.scored_on:
                raise SemAlignError(
                    f"{stored.path} was scored on other images, and has no checkpoint to score again.\n"
                    "Delete its result.json to train it again, or choose another --output-dir."
                )

    def fetch_models(self, read_dataset: Reader) -> None:
        """Download and cache every pretrained model that the unfinished runs load, as their nodes may be offline.

        Args:
            read_dataset: Reads the dataset that a config describes. Text encoders need its class names.

        Raises:
            SemAlignError: If a model cannot be loaded.
        """
        first_runs = {_models_key(self._configs[run.folder]): run.folder for run in reversed(self.unfinished)}
        class_names: dict[Hashable, list[str]] = {}
        for folder in reversed(first_runs.values()):
            cfg = self._configs[folder]
            dataset_key = (cfg.DATASET.NAME, cfg.DATASET.ROOT)
            with _errors_naming(folder), log_level(logging.ERROR):
                if dataset_key not in class_names:
                    class_names[dataset_key] = read_dataset(cfg).class_names
                _prefetch_models(cfg, class_names[dataset_key])

    def record_plan(self) -> None:
        """Add the runs to sweep.json, so that a report can tell which are missing. Call it under the folder's lock."""
        write_plan(self.folder, read_plan(self.folder) | self._plan)

    def _stored_run(self, folder: Path) -> Run:
        return Run(self.folder / folder, [self._configs[folder].values])

    def _add_run(self, run: SweepRun) -> None:
        """Validate a run, and record its config, its place in the plan, its cache size and its state."""
        with _errors_naming(run.folder):
            cfg = _validated_config(run.settings | {"OUTPUT_DIR": self.folder / run.folder})
            self._configs[run.folder] = cfg
            stored = self._stored_run(run.folder)
            if stored.is_started:
                refuse_deleted_settings(stored, cfg, run.settings)
        targets = cfg["DATASET.TARGET_DOMAINS"]
        self._plan.tasks.add(PlannedTask(cfg["DATASET.NAME"], cfg["DATASET.NUM_LABELED"], targets, cfg["SEED"]))
        self._plan.runs[run.folder.as_posix()] = PlannedRun(targets, cfg["SEED"], run.point)
        if cfg["TRAINER.NAME"] != FIT:
            self._cache_sizes |= _image_cache_sizes(cfg)
        self.wants_gpu |= cfg["USE_CUDA"]
        if stored.result_json:
            self.states[run.folder] = "finished"
        else:
            self.states[run.folder] = "started" if stored.is_started else "new"


def refuse_deleted_settings(run: Run, cfg: Config, stated: Settings) -> None:
    """Refuse a run that was started with a setting that has since been deleted from its sweep.

    `semalign train` keeps a stored setting that the command leaves out. A sweep states the whole experiment, so a
    setting that it leaves out asks for the default.

    The sweep's settings are compared with and without the omitted ones, and not with the stored config. So a default
    that has changed since the run was started makes no difference.

    Args:
        run: A run that has been started.
        cfg: Its config, with the `stated` settings applied over those that it stored.
        stated: The settings that the sweep gives the run.

    Raises:
        SemAlignError: If leaving out the omitted settings would change the experiment.
    """
    omitted = {
        key: cfg[key] for key in cfg.options if cfg.origin(key) is Origin.STORED and _was_chosen(key, cfg, run.record)
    }
    if not omitted:
        return
    former_defaults = {key: value for key, value in run.record.former_defaults.items() if key in cfg.options}
    stated = stated | {"DATASET.ROOT": cfg["DATASET.ROOT"], "OUTPUT_DIR": ""}
    before = _experiment_identity(former_defaults | omitted | stated)
    after = _experiment_identity(former_defaults | stated)
    changed = [key for key in before if key in after and before[key] != after[key]]
    changed.sort(key=lambda key: key not in omitted)  # the omitted keys come before those that follow from them
    changes = [f"{key} was {before[key]}, now {'not set' if after[key] in ('', ()) else after[key]}" for key in changed]
    if changes:
        raise SemAlignError(
            f"{run.path} holds a run with other settings: {'; '.join(changes[:8])}.\n"
            "Put the earlier settings back in the sweep, or choose another --output-dir."
        )


def _was_chosen(key: str, cfg: Config, record: RunRecord) -> bool:
    """Return whether the user chose the stored value of a key, and did not just accept its default.

    Run folders of formats 1 and 2 do not record that. There, a value counts as chosen if it differs both from the
    default of that release and from the current one.
    """
    if record.first_format > 2:
        return key in record.chosen
    option = cfg.options[key]
    if option.depends_on_data or key == SOURCES:  # the run stored a value that it derived from the data
        return False
    former_default = option.parse(key, record.former_defaults.get(key, option.default))
    is_override = option.changes_result and not option.is_location and cfg[key] not in (option.default, former_default)
    return is_override or key in record.chosen


def _experiment_identity(settings: Settings) -> Settings:
    """Return the identity of a new run with these settings, plus the keys that decide which images it reads."""
    cfg = fit_config(settings) if settings["TRAINER.NAME"] == FIT else build_config(settings)
    data_keys = [SOURCES, "DATASET.SPLIT_DIR", *(key for key, option in cfg.options.items() if option.for_folders)]
    return identity_of(cfg) | {key: cfg[key] for key in data_keys}


def _validated_config(settings: Settings) -> Config:
    """Build a run's config, and check it against the run that its folder may already hold."""
    if settings["TRAINER.NAME"] != FIT:
        cfg = run_config(settings)
        check_settings(cfg)
        return cfg
    cfg = fit_config(settings)
    earlier = earlier_fit([settings])
    if earlier is None:
        return cfg
    resuming.check_settings(earlier, cfg)
    return replace(cfg, first_format=earlier.record.first_format)


@contextmanager
def _errors_naming(folder: Path) -> Iterator[None]:
    """Prefix any `SemAlignError` with the run's folder, unless its message names the folder already."""
    try:
        yield
    except SemAlignError as error:
        raise SemAlignError(str(error) if str(folder) in str(error) else f"{folder}: {error}") from None


def _models_key(cfg: Config) -> Hashable:
    """Return a key that is equal only for runs that load the same models. It ignores floats, such as OPTIM.LR."""
    keys = [key for key in cfg.options if key.startswith(("TRAINER.", "MODEL.", "DATASET.NAME"))]
    return tuple((key, cfg[key]) for key in keys if not isinstance(cfg[key], float))


def _prefetch_models(cfg: Config, class_names: list[str]) -> None:
    """Build the run's models, which leaves their weights and the class names' embeddings in their caches."""
    with preserve_random_state():
        if cfg["TRAINER.NAME"] == FIT:
            build_backbone(cfg)
            embed_class_names(cfg, class_names, [])
        else:
            build_method(cfg, class_names)


def _image_cache_sizes(cfg: Config) -> dict[Hashable, int]:
    """Return the bytes that each of a run's domains takes in the cache of decoded images, without reading any image.

    Runs that reuse a cache entry have the same key for it. A domain is cached once as a source and once as a target.
    The result is empty for a folder, whose size only its images can tell.
    """
    data = cfg.DATASET
    if data.NAME not in BENCHMARKS or not data.CACHE:
        return {}
    benchmark = BENCHMARKS[data.NAME]
    height, width = cfg.INPUT.SIZE
    return {
        (data.NAME, domain, domain in data.TARGET_DOMAINS, height, width): num_images * height * width * 3
        for domain, num_images in zip(benchmark.domains, benchmark.domain_sizes, strict=True)
        if domain in data.TARGET_DOMAINS or domain in (data.SOURCE_DOMAINS or benchmark.domains)
    }
