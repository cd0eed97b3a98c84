"""Writing down what a run is: its settings, its images and the labels that it was given."""

from dataclasses import asdict, replace
from pathlib import Path

import yaml

from semalign.config.config import Config, Origin
from semalign.config.tree import nest
from semalign.data.dataset import Dataset
from semalign.data.given_labels import LABELS_FILE
from semalign.data.request import DataRequest
from semalign.data.splits import write_split
from semalign.files import FORMATS, write_json, write_text
from semalign.runs import run as files
from semalign.runs.identity import SOURCES, TRAINING_IMAGES, Record, identity_of, located
from semalign.runs.manifest import Manifest, training_digest
from semalign.runs.run import Run
from semalign.runs.seen import write_signatures


def record_run(run: Run, staging: Path, cfg: Config, dataset: Dataset, continued: Run | None = None) -> None:
    """Write the run's files into `staging`, from `Run.replacing`. `continued` is the run that it resumes."""
    digest = training_digest(dataset.split, dataset.digests)
    earlier = continued or (run if run.is_begun else None)
    kept = [key for key in earlier.record.chosen if cfg.origin(key) is Origin.STORED] if earlier else []
    given = [key for key, option in cfg.options.items() if cfg.is_given(key) and option.is_stored]
    chosen = [key for key in cfg.options if key in {*kept, *given} and (key != SOURCES or cfg[key])]  # none are all
    identity = identity_of(cfg) | {SOURCES: dataset.sources, TRAINING_IMAGES: digest}
    record = replace(continued.record, identity=identity, chosen=chosen) if continued else Record(identity, chosen)
    write_record(staging, record)
    _write_settings(staging / files.CONFIG, cfg, dataset, run)
    write_split(staging / files.SPLIT, dataset.split)
    if dataset.given_labels.tables:
        dataset.given_labels.write(staging / LABELS_FILE, run.path, dataset.image_dir)

    manifest = Manifest.of(dataset)
    if continued and continued.format > 1:  # It keeps the names, and the held-out images, that it began with.
        stored = continued.manifest()
        lists = {use: getattr(stored, use) for use in ("labeled", "unlabeled", "held_out", "copies", "skipped")}
        manifest = replace(manifest, **lists, digests=stored.digests, groups={**stored.groups, **manifest.groups})
    manifest.write(staging / files.MANIFEST)
    has_them = run.is_begun and run.file(files.SIGNATURES).exists() and run.record.identity[TRAINING_IMAGES] == digest
    if not (dataset.is_benchmark or has_them):  # a sweep on a benchmark would store the same ones hundreds of times
        write_signatures(staging / files.SIGNATURES, dataset, DataRequest.from_config(cfg))


def write_record(folder: Path, record: Record) -> None:
    write_json(folder / files.RECORD, {"format": FORMATS["run folder"]} | asdict(record))


def _write_settings(file: Path, cfg: Config, dataset: Dataset, run: Run) -> None:
    settings = located(cfg)
    settings["DATASET.ROOT"] = _absolute(settings["DATASET.ROOT"])
    if settings["DATASET.SPLIT_DIR"]:
        settings["DATASET.SPLIT_DIR"] = _absolute(settings["DATASET.SPLIT_DIR"])
    settings["DATASET.MORE_LABELS"] = [_absolute(run.path / LABELS_FILE)] if dataset.given_labels.tables else []
    if dataset.targets:
        settings[SOURCES] = dataset.sources
    plain = {key: list(value) if isinstance(value, tuple) else value for key, value in settings.items()}
    write_text(file, yaml.safe_dump(nest(plain), default_flow_style=None, allow_unicode=True))


def _absolute(path: str | Path) -> str:
    return str(Path(path).expanduser().absolute())
