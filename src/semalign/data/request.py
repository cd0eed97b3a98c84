"""Which images a run asks for, and how they are to be read and divided."""

from collections.abc import Sequence
from dataclasses import dataclass, fields

from semalign.config.config import Config
from semalign.config.keys import FIT


@dataclass(frozen=True, kw_only=True)
class DataRequest:
    """What a reader needs of a config. The fields from `name` on are keys of DATASET; docs/config.md explains each."""

    seed: int  # of the split
    needs_labels: bool  # else a class may have fewer than were asked for, or none
    workers: int  # threads that decode images
    uses_legacy_split: bool  # The run was begun by a release that knew only copies with equal bytes, and no groups.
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
        keys = {field.name: f"DATASET.{field.name.upper()}" for field in fields(cls)}
        return cls(
            seed=cfg["DATASET.SPLIT_SEED"] if cfg["DATASET.SPLIT_SEED"] >= 0 else cfg["SEED"],
            needs_labels=cfg["TRAINER.NAME"] != FIT,
            workers=cfg["DATALOADER.NUM_WORKERS"],
            uses_legacy_split=cfg.first_format < 3,
            **{name: cfg[key] for name, key in keys.items() if key in cfg.values},
        )
