"""Every declared key changes the run, is refused, or is declared to change nothing. A change always shows.

By default each key is tried with one trainer. `--hypothesis-profile long` tries it with every trainer that has it.
"""

import hashlib
import json
import shutil

import numpy as np
import pytest
import torch
from hypothesis import settings
from PIL import Image
from support import QUICK_FIT, TRAINERS, make_folder, refusal, run, train

import semalign
from semalign.config.option import Role, Scope, is_in_effect
from semalign.errors import SemAlignError
from semalign.fitting.config import FIT_COMMAND_OPTIONS
from semalign.methods import Method, find_method
from semalign.models.timm_networks import create_network
from semalign.runs.run import Run
from semalign.setup.resolve import options_of

pytestmark = pytest.mark.slow

IS_LONG = not settings().derandomize
SMALL = {
    "DATASET.NAME": "SSDGFolder",
    "DATASET.PROTOCOL": "paper",
    "DATASET.TARGET_DOMAINS": ["d"],
    "DATASET.NUM_LABELED": 18,
    "DATASET.VAL_PERCENT": 0.2,
    "MODEL.BACKBONE.NAME": "test_resnet",
    "MODEL.BACKBONE.PRETRAINED": False,
    "INPUT.SIZE": 16,
    "INPUT.CUTOUT_LEN": 4,
    "DATALOADER.TRAIN_X.BATCH_SIZE": 6,
    "OPTIM.MAX_EPOCH": 3,
    "TRAIN.EPOCH_STEPS": 1,
    "USE_CUDA": False,
}
# Another value for each key that is text or a list, or whose next number would do too little. FILES is a folder.
OTHER_VALUES = {
    "NAME": "test_efficientnet",
    "TRAINER.NAME": "Distill",
    "DATASET.NAME": "SSDGPACS",
    "SOURCE_DOMAINS": ["a", "b"],
    "TARGET_DOMAINS": ["c"],
    "NUM_LABELED": 9,
    "SPLIT_SEED": 5,
    "VAL_PERCENT": 0.4,
    "LONG_TAIL": 5,
    "WRONG_LABELS": 0.5,
    "SIZE": 24,
    "VALUE_RANGE": [0, 1000],
    "PIXEL_MEAN": [0.1, 0.2, 0.3],
    "PIXEL_STD": [0.5, 0.1, 0.5],
    "TRANSFORMS": ["normalize"],
    "STRONG_TRANSFORMS": ["normalize"],
    "WEIGHTS": "FILES/weights.pt",
    "INIT_WEIGHTS": "FILES/model.safetensors",
    "TRAINED_BLOCKS": 1,
    "MAX_STEPS": 1,
    "STEPSIZE": [2],
    "WARMUP_EPOCH": 2,
    "TEXT_ENCODER": "FILES/text.npy",
    "TEMPLATES": ["one {}."],
    "DESCRIPTIONS": "FILES/descriptions.yaml",
    "ADAIN_VGG": "FILES/other_vgg_normalised.pth",
    "ADAIN_DECODER": "FILES/other_decoder.pth",
    "CONF_THRE": 0.99,
    "CERTAINTY": 1,
    "BANK_SIZE": 1,
    "DECAY": 0.1,
    "LABEL": "mine",
}
# The first say where files are, as the keys for folders do. Compiling takes minutes, and the last needs a broken file.
HELD_ELSEWHERE = {"DATASET.ROOT", "DATASET.SPLIT_DIR", "OUTPUT_DIR", "RESUME", "TEST.NO_TEST"}
HELD_ELSEWHERE |= {"TRAIN.COMPILE", "DATASET.SKIP_UNREADABLE"}
REFUSED = {"TRAINER.NAME", "DATASET.NAME", "MODEL.BACKBONE.PRETRAINED", "TRAIN.PRECISION", "DATALOADER.TRAIN_X.SAMPLER"}
OPTIMIZER_KEYS = [key.removeprefix("C") for key in Method.options if key.startswith("C_OPTIM.") and key != "C_OPTIM.LR"]


def context_of(key, trainer):
    """The other settings without which the key has nothing to act on."""
    node, _, name = key.rpartition(".")
    steps = {f"{node}.LR_SCHEDULER": "single_step", f"{node}.STEPSIZE": [1]}
    warmup = {f"{node}.WARMUP_EPOCH": 2}
    return {
        "STEPSIZE": steps,
        "GAMMA": steps,
        "WARMUP_TYPE": warmup,
        "WARMUP_CONS_LR": warmup,
        "WARMUP_MIN_LR": warmup,
        "WEIGHTS": {"MODEL.BACKBONE.PRETRAINED": True, key: "FILES/first_weights.pt"},
        "PRETRAINED": {key: True, "MODEL.BACKBONE.WEIGHTS": "FILES/weights.pt"},
        "COUNT_ITER": {"OPTIM.MAX_EPOCH": 1},
        "BALANCED": {"DATASET.LONG_TAIL": 4},
        "VAL_EVERY_CLASS": {"DATASET.VAL_PERCENT": 0.15},
        "BANK_SIZE": {f"{node}.EXTRA_AUG_PROB": 1 / 3},
        "INFERENCE_MODE": {f"{node}.CLASSIFIER": "stochastic"},
        "N_ENSEMBLE": {f"{node}.CLASSIFIER": "stochastic"},
        "MASK_CON": {f"{node}.CONF_THRE": 0.99},
        "TEMPLATES": {"MODEL.BACKBONE.NAME": "CLIP", "MODEL.BACKBONE.PRETRAINED": True} if trainer == "fit" else {},
        "DESCRIPTIONS": {"MODEL.BACKBONE.NAME": "CLIP", "MODEL.BACKBONE.PRETRAINED": True} if trainer == "fit" else {},
    }.get(name, {})


def other_values(key, option, now):
    if option.choices:
        return [choice for choice in option.choices if choice not in (now, "auto")]
    if named := OTHER_VALUES.get(key) or OTHER_VALUES.get(key.rpartition(".")[2]):
        return [named]
    if isinstance(now, bool):
        return [not now]
    return [2 * now + 2] if isinstance(now, int) else [now / 2]


def is_used_by(trainer, key):
    """A sweep sends the same keys to every row, so ERM accepts those of the views and images that it does not have."""
    of_strong_views = key.endswith(("STRONG_TRANSFORMS", "RANDAUGMENT_N", "CUTOUT_N", "CUTOUT_LEN"))
    return trainer != "ERM" or not (of_strong_views or "TRAIN_U." in key or key.endswith("ALL_AS_UNLABELED"))


def cases():
    for trainer in [*TRAINERS, "fit"]:
        options = FIT_COMMAND_OPTIONS if trainer == "fit" else options_of(find_method(trainer))
        for key, option in options.items():
            is_own = key.startswith("TRAINER.") and key.split(".", 2)[-1] not in (*Method.options, "NAME")
            is_tried = IS_LONG or trainer in ("SemAlign", "fit") or (is_own and not key.endswith(tuple(OPTIMIZER_KEYS)))
            if is_tried and not option.for_folders and key not in HELD_ELSEWHERE and is_used_by(trainer, key):
                yield pytest.param(trainer, key, option, id=f"{trainer}-{key}")


@pytest.fixture(scope="module")
def outcome(tmp_path_factory, adain_weights, tiny_clip, trained):
    """Runs a trainer or a fit, once for each set of settings. Returns its folder, its model's digest and its result."""
    files, known = tmp_path_factory.mktemp("files"), {}
    root = make_folder(files / "images", each=6, seed=21)
    make_folder(root, "a", ["cat"], each=8, seed=22)
    shutil.copy(root / "d/cat/0.png", root / "b/cat/leak.png")
    rng = np.random.default_rng(0)
    for domain in "ad":  # oblong, and of 16 bits
        Image.fromarray(rng.integers(0, 4000, (20, 40), np.uint16)).save(root / domain / "dog/0.png")
    (root / "weights").symlink_to(adain_weights)
    for name in ("first_weights.pt", "weights.pt"):
        torch.save(create_network("test_resnet", (16, 16)).state_dict(), files / name)
    for file in adain_weights.glob("*.pth"):
        torch.save({name: tensor.flip(0) for name, tensor in torch.load(file).items()}, files / f"other_{file.name}")
    run("export", trained, "--output", files / "model.safetensors")
    np.save(files / "text.npy", rng.normal(size=(3, 8)))
    (files / "descriptions.yaml").write_text("cat: a red thing")

    def outcome_of(given, folder=None):
        text = json.dumps(given).replace("FILES", str(files)).replace('"CLIP"', json.dumps(str(tiny_clip[0])))
        if folder or text not in known:
            output = folder or tmp_path_factory.mktemp("run")
            result = train(root, output, base=json.loads(text))
            model, digest = semalign.load(output).classifier, hashlib.sha256()
            for tensor in model.state_dict().values():
                digest.update(tensor.numpy().tobytes())
            scored = [model.description(), result["scored_on"], result["measure"]]
            known[text] = output, (digest.hexdigest(), json.dumps(scored)), result
        return known[text]

    return outcome_of


def first_settings(trainer, key, option):
    given = SMALL | {"TRAINER.NAME": trainer}
    if trainer == "fit":
        given = {name: value for name, value in (given | QUICK_FIT).items() if name in FIT_COMMAND_OPTIONS}
    else:
        method = find_method(trainer)
        if "CONF_THRE" in method.options:  # so that the terms on pseudo-labels count from the first step
            given[f"{method.node()}.CONF_THRE"] = 0.4
        if trainer == "SemAlign":
            given["TRAINER.SEMALIGN.TEXT_ENCODER"] = "CLIP"
    if option.only_if:
        given[f"{key.rpartition('.')[0]}.{option.only_if[0]}"] = option.only_if[1]
    return given | context_of(key, trainer)


@pytest.mark.parametrize(("trainer", "key", "option"), list(cases()))
def test_a_key_changes_the_run_is_refused_or_is_declared_to_change_nothing(outcome, tmp_path, trainer, key, option):
    first = first_settings(trainer, key, option)
    folder, model, result = outcome(first)
    now, effects = Run(folder).settings[key], []
    for value in other_values(key, option, now):
        try:
            _, other_model, other_result = outcome(first | {key: value})
        except SemAlignError as error:
            assert key in REFUSED, error  # so that a slip in this test does not pass for a refusal
            effects.append("refused")
            continue
        if not option.changes_result:
            assert other_model == model or key == "TRAIN.WINOGRAD"  # which changes the rounding
            effects.append("none")
        elif other_model != model:
            assert option.role is Role.STATED or any(
                other_result.get(shown) != result.get(shown) for shown in ("departures", "method_files", "backbone")
            )
            if not (trainer == "fit" and option.refit_may_change):
                assert "holds a" in refusal(
                    outcome, first | {key: value}, shutil.copytree(folder, tmp_path / str(len(effects)))
                )
            effects.append("changed")
    assert effects, f"{key} was accepted, and changed nothing"


def test_a_key_that_another_switches_off_is_named_and_is_no_departure(outcome, said):
    options = options_of(find_method("FixMatch"))
    first = SMALL | {"TRAINER.NAME": "FixMatch"}
    defaults = {key: option.default for key, option in options.items()} | first
    unused = {
        key: other_values(key, o, o.default)[0] for key, o in options.items() if not is_in_effect(key, o, defaults)
    }
    (_, model, result), (_, other_model, other_result) = outcome(first), outcome(first | unused)
    assert (model, result["departures"]) == (other_model, other_result["departures"])
    printed = said()
    assert len(unused) > 10 and all(f"{key} has no effect unless" in printed for key in unused)


def test_evaluate_refuses_every_key_outside_its_scope(trained, images):
    options = options_of(find_method("SemAlign"))
    for key in [key for key, option in options.items() if Scope.EVALUATE not in option.scope]:
        assert key in refusal(run, "evaluate", trained, images, key, options[key].default)
