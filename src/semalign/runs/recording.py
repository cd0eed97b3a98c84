"""Writing down what a run is: its settings, its images and the labels that it was given."""

from dataclasses import asdict, replace
from pathlib import Path

import yaml

from semalign.config.config import Config, Origin, nest
from semalign.data.dataset import LABELS_FILE, Dataset
from semalign.data.request import DataRequest
from semalign.data.splits import write_split
from semalign.runs.identity import SOURCES, TRAINING_IMAGES, RunRecord, absolute_settings, identity_of
from semalign.runs.manifest import Manifest, training_digest
from semalign.runs.run import CONFIG, MANIFEST, RECORD, SIGNATURES, SPLIT, Run
from semalign.runs.seen_images import write_signatures
from semalign.utils.files import FORMATS, write_json, write_text


def record_run(run: Run, staging: Path, cfg: Config, dataset: Dataset, continued: Run | None = None) -> None:
    """Write the run's files into `staging`, from `Run.replacing`. `continued` is the run that it resumes."""
    digest = training_digest(dataset.split, dataset.digests)
    earlier = continued or (run if run.is_started else None)
    kept = [key for key in earlier.record.chosen if cfg.origin(key) is Origin.STORED] if earlier else []
    given = [key for key, option in cfg.options.items() if cfg.is_given(key) and option.is_stored]
    chosen = [key for key in cfg.options if key in {*kept, *given} and (key != SOURCES or cfg[key])]  # none are all
    identity = identity_of(cfg) | {SOURCES: dataset.sources, TRAINING_IMAGES: digest}
    record = replace(continued.record, identity=identity, chosen=chosen) if continued else RunRecord(identity, chosen)
    write_record(staging, record)
    _write_settings(staging / CONFIG, cfg, dataset, run)
    write_split(staging / SPLIT, dataset.split)
    if dataset.extra_labels.tables:
        dataset.extra_labels.write(staging / LABELS_FILE, run.path, dataset.image_dir)

    manifest = Manifest.of(dataset)
    if continued and continued.format > 1:  # It keeps the names, and the held-out images, that it began with.
        stored = continued.manifest()
        lists = {use: getattr(stored, use) for use in ("labeled", "unlabeled", "held_out", "copies", "skipped")}
        manifest = replace(manifest, **lists, digests=stored.digests, groups={**stored.groups, **manifest.groups})
    manifest.write(staging / MANIFEST)
    has_them = run.is_started and run.file(SIGNATURES).exists() and run.record.identity[TRAINING_IMAGES] == digest
    if not (dataset.is_benchmark or has_them):  # a sweep on a benchmark would store the same ones hundreds of times
        write_signatures(staging / SIGNATURES, dataset, DataRequest.from_config(cfg))


def write_record(folder: Path, record: RunRecord) -> None:
    write_json(folder / RECORD, {"format": FORMATS["run folder"]} | asdict(record))


def _write_settings(file: Path, cfg: Config, dataset: Dataset, run: Run) -> None:
    settings = absolute_settings(cfg)
    settings["DATASET.ROOT"] = _absolute(settings["DATASET.ROOT"])
    if settings["DATASET.SPLIT_DIR"]:
        settings["DATASET.SPLIT_DIR"] = _absolute(settings["DATASET.SPLIT_DIR"])
    settings["DATASET.MORE_LABELS"] = [_absolute(run.path / LABELS_FILE)] if dataset.extra_labels.tables else []
    if dataset.targets:
        settings[SOURCES] = dataset.sources
    plain = {key: list(value) if isinstance(value, tuple) else value for key, value in settings.items()}
    write_text(file, yaml.safe_dump(nest(plain), default_flow_style=None, allow_unicode=True))


def _absolute(path: str | Path) -> str:
    return str(Path(path).expanduser().absolute())
