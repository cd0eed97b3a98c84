"""The settings that say which images a run uses, and how they are read and split."""

from collections.abc import Sequence
from dataclasses import dataclass, fields

from semalign.config.config import Config
from semalign.config.keys import FIT


@dataclass(frozen=True, kw_only=True)
class DataRequest:
    """The settings that a dataset reader needs from a config.

    Each field from `name` on holds the DATASET key of the same name, which docs/config.md explains.

    Attributes:
        seed: The seed of the split: DATASET.SPLIT_SEED if it is set, else SEED.
        needs_labels: Whether every class must have as many labels as were asked for. `fit` accepts fewer, or none.
        workers: The number of threads that decode images.
        uses_legacy_split: Whether the run was started by a release that knew neither near-duplicates nor groups.
    """

    seed: int
    needs_labels: bool
    workers: int
    uses_legacy_split: bool
    name: str
    root: str
    source_domains: Sequence[str]
    target_domains: Sequence[str]
    num_labeled: int
    split_dir: str
    layout: str
    suffixes: Sequence[str]
    table: str
    columns: Sequence[str]
    group: str
    unlisted: str
    more_labels: Sequence[str]
    classes: Sequence[str]
    literal_labels: bool
    separate_copies: bool | str
    val_percent: float
    val_every_class: bool
    long_tail: float
    wrong_labels: float
    skip_unreadable: bool
    cache: bool | str

    @classmethod
    def from_config(cls, cfg: Config) -> "DataRequest":
        """Collect the dataset settings from a config."""
        keys = {field.name: f"DATASET.{field.name.upper()}" for field in fields(cls)}
        return cls(
            seed=cfg["DATASET.SPLIT_SEED"] if cfg["DATASET.SPLIT_SEED"] >= 0 else cfg["SEED"],
            needs_labels=cfg["TRAINER.NAME"] != FIT,
            workers=cfg["DATALOADER.NUM_WORKERS"],
            uses_legacy_split=cfg.first_format < 3,
            **{name: cfg[key] for name, key in keys.items() if key in cfg.values},
        )
