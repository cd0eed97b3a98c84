"""The defaults that depend on other settings. They lie over the paper's, and under all that the user gives."""

from collections.abc import Collection, Mapping

from semalign.config.option import AUTO, Option
from semalign.config.tree import Settings
from semalign.data.benchmarks import BENCHMARKS
from semalign.data.names import FOLDER
from semalign.inference.loading import stored_classifier
from semalign.models.hub import is_local
from semalign.models.pretraining import PAPER_WEIGHTS, OwnInput, is_transformer, own_input
from semalign.models.towers import is_hugging_face

_INPUT_KEYS = ("INPUT.SIZE", "INPUT.PIXEL_MEAN", "INPUT.PIXEL_STD", "INPUT.INTERPOLATION")  # the fields of OwnInput
# Chosen on held-out source images; docs/backbones.md has the runs.
_TRANSFORMER_RATES = {
    "OPTIM.NAME": "adamw",
    "OPTIM.LR": 1e-5,
    "OPTIM.WEIGHT_DECAY": 0.05,
    "MODEL.BACKBONE.LAYER_DECAY": 0.8,
}
_FOLLOW_THE_BACKBONE = ("MODEL.BACKBONE.NAME", "MODEL.BACKBONE.WEIGHTS", *_INPUT_KEYS, *_TRANSFORMER_RATES)


def dependent_defaults(settings: Settings, given: Collection[str], options: Mapping[str, Option]) -> Settings:
    """For the keys that were not given. `auto` stands for what the run decides once it has read its images."""
    defaults: Settings = {}
    is_folder = settings["DATASET.NAME"] == FOLDER
    protocol = settings["DATASET.PROTOCOL"]
    if protocol == AUTO:
        protocol = "own" if is_folder else "paper"
    if protocol == "own":
        defaults |= _own_images(settings, given, options)
    if not all(key in given for key in _FOLLOW_THE_BACKBONE):  # a stored run gives them all
        defaults |= _of_the_backbone(settings, given)
    if protocol == "paper" or (settings | defaults)["MODEL.BACKBONE.NAME"] in PAPER_WEIGHTS:
        defaults.pop("INPUT.INTERPOLATION", None)  # the paper's protocol and network hold to the pixel
    if settings["DATASET.NAME"] not in BENCHMARKS:
        defaults |= {"DATASET.SEPARATE_COPIES": True, "INPUT.VALUE_RANGE": AUTO}
    schedule = (settings if "OPTIM.LR_SCHEDULER" in given else settings | defaults)["OPTIM.LR_SCHEDULER"]
    if schedule == "cosine_steps":
        defaults |= {key: schedule for key in options if key.endswith("_OPTIM.LR_SCHEDULER")}
    return {key: value for key, value in defaults.items() if key not in given} | {"DATASET.PROTOCOL": protocol}


def _own_images(settings: Settings, given: Collection[str], options: Mapping[str, Option]) -> Settings:
    defaults: Settings = {
        "INPUT.FIT": "whole",
        "DATASET.VAL_EVERY_CLASS": True,
        "DATALOADER.TRAIN_X.SAMPLER": AUTO,
        "DATALOADER.TRAIN_X.BALANCED": AUTO,
        "OPTIM.LR_SCHEDULER": "cosine_steps",
        "TRAIN.EPOCH_STEPS": 0 if "TRAIN.COUNT_ITER" in given else AUTO,
    }
    asks_for_mirrors = "INPUT.TRANSFORMS" in given and "random_flip" in settings["INPUT.TRANSFORMS"]
    for key, option in options.items():
        if key.endswith(("INPUT.TRANSFORMS", ".STRONG_TRANSFORMS")) and not asks_for_mirrors:
            defaults[key] = tuple(name for name in option.default if name != "random_flip")
    return defaults


def _of_the_backbone(settings: Settings, given: Collection[str]) -> Settings:
    """The input that its first weights were trained on, and the rates that suit its family."""
    name, defaults = settings["MODEL.BACKBONE.NAME"], Settings()
    if settings["MODEL.INIT_WEIGHTS"]:
        earlier = stored_classifier(settings["MODEL.INIT_WEIGHTS"])
        spec = earlier.backbone.spec
        defaults["MODEL.BACKBONE.NAME"] = spec.name
        found = OwnInput(tuple(spec.size), tuple(spec.mean), tuple(spec.std), earlier.preprocessing.interpolation)
        has_attention = is_transformer(spec.timm_name)
    elif settings["MODEL.BACKBONE.PRETRAINED"]:
        if is_hugging_face(name) and is_local(name):
            defaults["MODEL.BACKBONE.WEIGHTS"] = name  # a run is held to that key's content
        found, has_attention = own_input(name, settings["MODEL.BACKBONE.WEIGHTS"]), is_transformer(name)
    else:
        return {}
    if "normalize" not in settings["INPUT.TRANSFORMS"]:
        found = found._replace(mean=None, std=None)
    defaults |= {key: value for key, value in zip(_INPUT_KEYS, found, strict=True) if value}
    names_another = "OPTIM.NAME" in given and settings["OPTIM.NAME"] != _TRANSFORMER_RATES["OPTIM.NAME"]
    return defaults | (_TRANSFORMER_RATES if has_attention and not names_another else {})
