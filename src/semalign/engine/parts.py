"""From a run's config to the parts of its loop, none of which reads a config."""

from semalign.augment.views import View
from semalign.config.config import Config
from semalign.data.dataset import Dataset
from semalign.data.store import ImageStore
from semalign.engine.backbones import backbone_of
from semalign.engine.batches import Batches, BatchRecipe
from semalign.engine.loop import Loop
from semalign.engine.model_check import check_method
from semalign.engine.optimization import Optimizers
from semalign.engine.runtime import seed_globals
from semalign.engine.timeline import Timeline
from semalign.inference.loading import stored_classifier
from semalign.log import logger
from semalign.methods import Method, RunSize, find_method


def method_of(cfg: Config, class_names: list[str]) -> Method:
    seed_globals(cfg.SEED)
    method = find_method(cfg.TRAINER.NAME)(backbone_of(cfg), class_names, cfg.node)
    check_method(method)
    if cfg.MODEL.INIT_WEIGHTS:
        taken = stored_classifier(cfg.MODEL.INIT_WEIGHTS).pass_on_classes(method.head, class_names)
        logger.info(f"The head starts from the earlier one's for {taken} of {len(class_names)} classes.")
    return method


def loop_of(cfg: Config, method: Method, dataset: Dataset, store: ImageStore) -> Loop:
    """`cfg` has no `auto` left."""
    batches = Batches(dataset, store, method, _recipe_of(cfg, method))
    epoch_steps = cfg.TRAIN.EPOCH_STEPS or batches.pass_steps(cfg.TRAIN.COUNT_ITER)
    scheduled = epoch_steps * cfg.OPTIM.MAX_EPOCH
    timeline = Timeline(epoch_steps, min(scheduled, cfg.TRAIN.MAX_STEPS or scheduled))
    digests = [dataset.digests[item.path] for item in dataset.train]
    method.before_training(RunSize(len(digests), batches.groups, timeline.steps, digests))
    method.to(store.device)
    is_fp16 = cfg.TRAIN.PRECISION == "fp16"
    optimizers = Optimizers(method, cfg.OPTIM, layer_decay=cfg.MODEL.BACKBONE.LAYER_DECAY, is_fp16=is_fp16)
    return Loop(method, optimizers, batches, timeline, cfg.SEED)


def _recipe_of(cfg: Config, method: Method) -> BatchRecipe:
    labeled, unlabeled = cfg.DATALOADER.TRAIN_X, cfg.DATALOADER.TRAIN_U
    return BatchRecipe(
        seed=cfg.SEED,
        labeled_size=labeled.BATCH_SIZE,
        unlabeled_size=labeled.BATCH_SIZE if unlabeled.SAME_AS_X else unlabeled.BATCH_SIZE,
        pools_sources=labeled.SAMPLER == "RandomSampler",
        balances_classes=labeled.BALANCED,
        labeled_as_unlabeled_too=cfg.DATASET.ALL_AS_UNLABELED,
        reveals_labels=labeled.EVERY_LABEL,
        weak=View.from_node(cfg.INPUT.TRANSFORMS, cfg.INPUT),
        strong=View.from_node(method.settings.get("STRONG_TRANSFORMS", ()), cfg.INPUT),
    )
