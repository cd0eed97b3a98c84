"""What a run says of itself before its first step."""

from collections.abc import Collection

import torch

from semalign.config.config import Config
from semalign.data.dataset import Dataset
from semalign.engine.runtime import device_name
from semalign.errors import some
from semalign.log import logger

_FEW_STEPS = 100


def introduce(
    cfg: Config,
    dataset: Dataset,
    title: str,
    engine: str,
    device: torch.device,
    steps: int,
    departures: Collection[str],
) -> None:
    split, loader = dataset.split, cfg.DATALOADER.TRAIN_X
    target = ", ".join(dataset.targets) or ("the test images" if dataset.test else "no target")
    logger.info(
        f"{title} on {cfg.DATASET.NAME}: {', '.join(dataset.sources)} -> {target}, "
        f"{len(dataset.class_names)} classes, seed {cfg.SEED}\n"
        f"Split: {len(split.labeled):,} labeled, {len(split.unlabeled):,} unlabeled "
        f"({split.origin}, {split.digest[:12]}); {len(dataset.val):,} held out\n"
        f"Engine: {engine}, {cfg.TRAIN.PRECISION} on {device_name(device)}; {steps:,} steps"
    )
    if cfg.DATASET.PROTOCOL == "own":
        groups = "pool the sources" if loader.SAMPLER == "RandomSampler" else "have a group for each source"
        logger.info(f"Batches {groups}, and draw the classes {'equally' if loader.BALANCED else 'as they come'}.")
    if cfg.INPUT.VALUE_RANGE:
        logger.info("Deep images are scaled from {:g}, which is black, to {:g}.".format(*cfg.INPUT.VALUE_RANGE))
    if departures:
        logger.info(f"Not at the paper's settings: {some(departures, 12)}")
    if steps < _FEW_STEPS and not cfg.TRAIN.MAX_STEPS:
        logger.warning(f"{steps} steps are few. Raise OPTIM.MAX_EPOCH.")
