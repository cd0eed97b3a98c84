"""Writing the files that describe a run: its identity, settings, split, images and extra labels."""

from dataclasses import asdict, replace
from pathlib import Path

import yaml

from semalign.config.config import Config, Origin, nest
from semalign.data.dataset import LABELS_FILE, Dataset
from semalign.data.request import DataRequest
from semalign.data.splits import write_split
from semalign.runs.identity import SOURCES, TRAINING_IMAGES, RunRecord, absolute_settings, identity_of
from semalign.runs.manifest import IMAGE_LISTS, Manifest, training_digest
from semalign.runs.run import CONFIG, MANIFEST, RECORD, SIGNATURES, SPLIT, Run
from semalign.runs.seen_images import write_signatures
from semalign.utils.files import FORMATS, write_json, write_text


def record_run(run: Run, staging: Path, cfg: Config, dataset: Dataset, continued: Run | None = None) -> None:
    """Write run.json, config.yaml, split.json, images.json and, where needed, labels.json and signatures.npz.

    Args:
        run: The run that is being written.
        staging: The folder to write into, from `run.replacing()`.
        cfg: The run's fully resolved config.
        dataset: The dataset that it trains on.
        continued: The stored run that it resumes, if any.
    """
    digest = training_digest(dataset.split, dataset.digests)
    chosen = _chosen_keys(cfg, earlier=continued or (run if run.is_started else None))
    identity = identity_of(cfg) | {SOURCES: dataset.sources, TRAINING_IMAGES: digest}
    record = replace(continued.record, identity=identity, chosen=chosen) if continued else RunRecord(identity, chosen)
    write_record(staging, record)
    _write_settings(staging / CONFIG, cfg, dataset, run)
    write_split(staging / SPLIT, dataset.split)
    if dataset.extra_labels.tables:
        dataset.extra_labels.write(staging / LABELS_FILE, run.path, dataset.image_dir)

    manifest = Manifest.from_dataset(dataset)
    if continued and continued.format > 1:  # A resumed run keeps the paths and the held-out images that it began with.
        stored = continued.manifest()
        lists = {name: getattr(stored, name) for name in IMAGE_LISTS}
        manifest = replace(manifest, **lists, digests=stored.digests, groups={**stored.groups, **manifest.groups})
    manifest.write(staging / MANIFEST)

    has_signatures = run.is_started and run.file(SIGNATURES).exists() and run.record.identity[TRAINING_IMAGES] == digest
    if not (dataset.is_benchmark or has_signatures):  # A sweep on a benchmark would store hundreds of equal files.
        write_signatures(staging / SIGNATURES, dataset, DataRequest.from_config(cfg))


def write_record(folder: Path, record: RunRecord) -> None:
    """Write run.json into the folder, in the current format."""
    write_json(folder / RECORD, {"format": FORMATS["run folder"]} | asdict(record))


def _chosen_keys(cfg: Config, earlier: Run | None) -> list[str]:
    """Return the stored keys that the user set, in this command or in an earlier one whose value still applies."""
    chosen = {key for key, option in cfg.options.items() if cfg.is_given(key) and option.is_stored}
    if earlier:
        chosen |= {key for key in earlier.record.chosen if cfg.origin(key) is Origin.STORED}
    if not cfg[SOURCES]:  # An empty list means all domains, which is the default.
        chosen.discard(SOURCES)
    return [key for key in cfg.options if key in chosen]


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
