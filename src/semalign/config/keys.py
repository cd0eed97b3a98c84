"""The keys that every trainer shares. The defaults are the SemAlign paper's settings."""

from semalign.config.option import AUTO, Option, Role, Scope, under, with_fields

TRANSFORMS = ("random_translation", "random_flip", "randaugment_fixmatch", "cutout", "normalize")
FIT = "fit"  # TRAINER.NAME of a model from frozen features
EXACT = "exact"  # DATASET.SEPARATE_COPIES, for files with equal bytes alone

_TRAIN_AND_FIT = Scope.TRAIN | Scope.FIT
_EVERY_COMMAND = _TRAIN_AND_FIT | Scope.EVALUATE
_DECODING = _EVERY_COMMAND | Scope.DATA
READER_SCOPE = _DECODING | Scope.DASSL  # the scope of the keys that the readers of datasets honour

# The seven of CLIP's eighty that RISE uses, which the paper cites.
TEMPLATES = (
    "itap of a {}.",
    "a bad photo of the {}.",
    "a origami {}.",
    "a photo of the large {}.",
    "a {} in a video game.",
    "art of the {}.",
    "a photo of the small {}.",
)
PROMPT_OPTIONS = {
    "TEMPLATES": Option(TEMPLATES, "prompts, with `{}` for the class name"),
    "DESCRIPTIONS": Option("", "a YAML file of sentences for each class, used in their place", is_location=True),
}
FIT_OPTIONS = under("TRAINER.FIT", with_fields(PROMPT_OPTIONS, scope=Scope.FIT, refit_may_change=True))


_INPUT = {
    "SIZE": Option(
        (224, 224),
        "height and width, or one number; pretrained weights bring theirs",
        item=int,
        minimum=8,
        maximum=2048,
        scope=_TRAIN_AND_FIT,
        role=Role.TASK,
    ),
    "INTERPOLATION": Option(
        "bilinear",
        "the filter that resizes an image; pretrained weights bring theirs, except under the paper's protocol",
        choices=("bilinear", "bicubic"),
        scope=_TRAIN_AND_FIT,
    ),
    "TRANSFORMS": Option(("random_flip", "random_translation", "normalize"), "the weak view; the order is fixed"),
    "FIT": Option(
        "crop",
        "what scoring and prediction see: the centre, or all as training does",
        choices=("crop", "whole"),
        scope=_EVERY_COMMAND,
        role=Role.ROW,
    ),
    "VALUE_RANGE": Option(
        (),
        "black and white in deep images that declare no depth",
        item=float,
        depends_on_data=True,
        scope=_DECODING,
        role=Role.ROW,
        refit_may_change=True,
    ),
    "PIXEL_MEAN": Option(
        (0.485, 0.456, 0.406),
        "of `normalize`, from 0 to 1; pretrained weights bring theirs",
        item=float,
        scope=_TRAIN_AND_FIT,
    ),
    "PIXEL_STD": Option((0.229, 0.224, 0.225), "likewise", item=float, minimum=1e-6, scope=_TRAIN_AND_FIT),
    "RANDAUGMENT_N": Option(2, "operations for each image", minimum=0, maximum=100),
    "CUTOUT_N": Option(1, "holes for each image", minimum=0, maximum=100),
    "CUTOUT_LEN": Option(16, "side of a hole, in pixels", minimum=0),
}

_TASK = {
    "NAME": Option("", "SSDGPACS, SSDGOfficeHome, SSDGDigitsDG, SSDGMiniDomainNet, SSDGFolder, or one of Dassl's"),
    "SOURCE_DOMAINS": Option((), "`--source-domains`; empty means all but the target"),
    "TARGET_DOMAINS": Option((), "`--target-domains`"),
    "NUM_LABELED": Option(-1, "labels in all; -1 is 10 a class and domain on a benchmark, and all in a folder"),
}
_FOLDER = {
    "LAYOUT": Option(AUTO, "SSDGFolder: what each level of folders is, as in `class/domain`", depends_on_data=True),
    "SUFFIXES": Option((), "SSDGFolder: take only files with these endings; empty is any image"),
    "TABLE": Option(
        "", "SSDGFolder: a table of path, label and domain, in place of the folders", is_location=True, under_root=True
    ),
    "COLUMNS": Option((), "its columns of path, label, domain and part; empty seeks the usual names"),
    "GROUP": Option(AUTO, "its column of groups, such as patients; auto seeks the usual names, and none takes none"),
    "UNLISTED": Option(AUTO, "what becomes of the images that it omits", choices=(AUTO, "unlabeled", "ignore")),
    "MORE_LABELS": Option((), "SSDGFolder: tables, or run folders, whose labels lie over the others"),
    "CLASSES": Option((), "SSDGFolder: all the classes, where some have no label yet"),
    "LITERAL_LABELS": Option(False, "SSDGFolder: labels such as `-1` and `none` are classes"),
}
_READER = {
    **with_fields(_TASK, role=Role.STATED),
    # Where images lie and how a folder is read are no part of a run's identity: the images and labels are.
    **with_fields(_FOLDER, for_folders=True, changes_result=False, role=Role.TASK),
    "ROOT": Option("", "`--root`", changes_result=False),
    "SPLIT_DIR": Option("", "where split files are, if not in the dataset's folder", changes_result=False),
    "CACHE": Option(
        "auto", "keep decoded images on disk; auto: if they fit", ("auto", True, False), changes_result=False
    ),
    "SPLIT_SEED": Option(-1, "draws the labeled images; -1 is `SEED`", minimum=-1, maximum=2**32 - 1, role=Role.TASK),
    "PROTOCOL": Option(
        AUTO, "which defaults apply; auto is own for SSDGFolder", (AUTO, "own", "paper"), role=Role.TASK
    ),
    "SEPARATE_COPIES": Option(
        False,
        "copies of an image have one label, and one side of every score; exact: only files with equal bytes",
        choices=(False, True, EXACT),
        role=Role.TASK,
        refit_may_change=True,
    ),
    "VAL_PERCENT": Option(
        0.1, "SSDGFolder: share of each source class held out", minimum=0, maximum=0.9, role=Role.TASK
    ),
    "VAL_EVERY_CLASS": Option(
        False, "SSDGFolder: also hold out an image of a class whose share rounds to none", role=Role.TASK
    ),
    "LONG_TAIL": Option(1.0, "thin the sources' classes, the last to one in so many images", minimum=1, role=Role.AXIS),
    "WRONG_LABELS": Option(
        0.0, "give this share of the labeled images another class", minimum=0, maximum=1, role=Role.AXIS
    ),
}
_DATASET = {
    **with_fields(_READER, scope=READER_SCOPE),
    "ALL_AS_UNLABELED": Option(False, "add the labeled images to the unlabeled pool", role=Role.TASK),
    "SKIP_UNREADABLE": Option(
        False,
        "leave out images that cannot be read, and record them",
        scope=_DECODING,
        role=Role.TASK,
        refit_may_change=True,
    ),
}

_DATALOADER = {
    "TRAIN_X.BATCH_SIZE": Option(48, "labeled images in a step, shared among the sources", minimum=2, role=Role.BUDGET),
    "TRAIN_X.SAMPLER": Option(
        "SeqDomainSampler",
        "a BatchNorm group for each source; RandomSampler pools them",
        choices=("SeqDomainSampler", "RandomSampler"),
        depends_on_data=True,
    ),
    "TRAIN_X.BALANCED": Option(
        False, "draw the classes equally, and give rare ones a wider margin", depends_on_data=True
    ),
    "TRAIN_X.EVERY_LABEL": Option(False, "train on the labels that the split hides too, as a reference", role=Role.ROW),
    "TRAIN_U.SAME_AS_X": Option(True, "as many unlabeled images as labeled ones", role=Role.BUDGET),
    "TRAIN_U.BATCH_SIZE": Option(
        48,
        "unlabeled images in a step, when `SAME_AS_X` is off",
        minimum=1,
        only_if=("SAME_AS_X", False),
        role=Role.BUDGET,
    ),
    "TEST.BATCH_SIZE": Option(
        100, "images in an evaluation pass", minimum=1, changes_result=False, scope=Scope.TRAIN | Scope.EVALUATE
    ),
    "NUM_WORKERS": Option(
        4, "threads that decode images", minimum=0, maximum=256, changes_result=False, scope=_EVERY_COMMAND
    ),
}

_BACKBONE = {
    "NAME": Option("resnet18", "`--backbone`: a timm name, or a Hugging Face id or folder"),
    "PRETRAINED": Option(True, "start from `WEIGHTS`"),
    "WEIGHTS": Option(
        "", "a timm name, a Hugging Face id or folder, or a file; empty follows `NAME`", is_location=True
    ),
}
_MODEL = {
    **under("BACKBONE", with_fields(_BACKBONE, scope=_TRAIN_AND_FIT, role=Role.TASK)),
    "BACKBONE.TRAINED_BLOCKS": Option(-1, "train only this many, the last; 0 freezes all, -1 none", minimum=-1),
    "BACKBONE.LAYER_DECAY": Option(1.0, "each block's rate, as a share of the next one's", minimum=0, maximum=1),
    "INIT_WEIGHTS": Option("", "a run folder, checkpoint or export to start from", is_location=True, role=Role.TASK),
}

_TRAIN = {
    "MAX_STEPS": Option(0, "stop after this many steps, then evaluate; 0 is no limit", minimum=0, role=Role.BUDGET),
    "PRECISION": Option(
        "auto",
        "of the backbone in training; auto is fp32",
        choices=("auto", "fp32", "bf16", "fp16"),
        scope=_TRAIN_AND_FIT,
        role=Role.STATED,
        refit_may_change=True,
    ),
    "COMPILE": Option("auto", "`torch.compile` the backbone; auto is off", ("auto", True, False), role=Role.STATED),
    "WINOGRAD": Option(
        "auto",
        "faster 3 × 3 convolutions for fp32 on a CPU; auto is on for x86",
        choices=("auto", True, False),
        changes_result=False,
    ),
    "COUNT_ITER": Option(
        "train_u",
        "which stream measures an epoch",
        choices=("train_u", "train_x", "smaller_one"),
        only_if=("EPOCH_STEPS", 0, AUTO),
        role=Role.BUDGET,
    ),
    "EPOCH_STEPS": Option(
        0, "steps in an epoch; 0 leaves it to `COUNT_ITER`", minimum=0, depends_on_data=True, role=Role.BUDGET
    ),
    "CHECKPOINT_SECONDS": Option(
        300.0, "also save within an epoch, this often; 0 is never", minimum=0, changes_result=False
    ),
    "CHECKPOINT_FREQ": Option(0, "also keep the checkpoint of every n-th epoch", changes_result=False),
    "PRINT_FREQ": Option(10, "steps between lines of the log", minimum=1, changes_result=False),
}

_TEST = {
    "PER_CLASS_RESULT": Option(
        False, "log each class's accuracy; `result.json` always has it", changes_result=False, scope=_EVERY_COMMAND
    ),
    "NO_TEST": Option(False, "train without evaluating, and write no result", changes_result=False, is_stored=False),
    "SPLIT": Option(
        "test", "val reports on the sources' held-out images", ("test", "val"), scope=_EVERY_COMMAND, role=Role.TASK
    ),
}

FOLDER = "SSDGFolder"  # DATASET.NAME of own images


def optimizer_options(learning_rate: float, max_epoch: int = 0) -> dict[str, Option]:
    """Dassl's OPTIM node. A `max_epoch` of 0 follows OPTIM.MAX_EPOCH."""
    sgd, adam, steps = ("NAME", "sgd"), ("NAME", "adam", "adamw"), ("LR_SCHEDULER", "single_step", "multi_step")
    return {
        "NAME": Option("sgd", "optimiser", choices=("sgd", "adam", "adamw")),
        "LR": Option(learning_rate, "learning rate at the start", minimum=0),
        "MAX_EPOCH": Option(
            max_epoch,
            "epochs; in a trainer's node, 0 follows this one",
            minimum=min(max_epoch, 1),
            role=Role.BUDGET if max_epoch else Role.METHOD,
        ),
        "WEIGHT_DECAY": Option(5e-4, "on every parameter", minimum=0),
        "MOMENTUM": Option(0.9, "of SGD", minimum=0, maximum=1, only_if=sgd),
        "SGD_NESTEROV": Option(False, "Nesterov momentum", only_if=sgd),
        "ADAM_BETA1": Option(0.9, "of Adam", minimum=0, maximum=0.999999, only_if=adam),
        "ADAM_BETA2": Option(0.999, "of Adam", minimum=0, maximum=0.999999, only_if=adam),
        "LR_SCHEDULER": Option(
            "cosine",
            "stepped once an epoch; but cosine_steps falls to zero over the run's steps, and other nodes follow it",
            choices=("cosine", "cosine_steps", "single_step", "multi_step"),
        ),
        "STEPSIZE": Option((-1,), "epochs at which a step schedule drops", item=int, only_if=steps),
        "GAMMA": Option(0.1, "factor of each drop", minimum=0, only_if=steps),
        "WARMUP_EPOCH": Option(-1, "epochs of warm-up before the schedule starts"),
        "WARMUP_TYPE": Option("linear", "shape of the warm-up", choices=("linear", "constant")),
        "WARMUP_CONS_LR": Option(1e-5, "rate of a constant warm-up", minimum=0, only_if=("WARMUP_TYPE", "constant")),
        "WARMUP_MIN_LR": Option(1e-5, "first rate of a linear warm-up", minimum=0, only_if=("WARMUP_TYPE", "linear")),
    }


SHARED_OPTIONS = {
    "SEED": Option(
        1,
        "`--seed`: decides the labels, the batches and the first weights",
        minimum=0,
        maximum=2**32 - 1,
        scope=READER_SCOPE & ~Scope.EVALUATE,
        role=Role.STATED,
    ),
    "OUTPUT_DIR": Option(
        "./output", "`--output-dir`: the run folder", changes_result=False, scope=_TRAIN_AND_FIT, is_stored=False
    ),
    "RESUME": Option("", "`--resume`: another run folder to carry on from", changes_result=False, is_stored=False),
    "USE_CUDA": Option(True, "use the first visible GPU, if there is one", changes_result=False, scope=_DECODING),
    "LABEL": Option(
        "", "the run's row in tables; empty is the method's name", changes_result=False, scope=_TRAIN_AND_FIT
    ),
    "TRAINER.NAME": Option("SemAlign", "`--trainer`", scope=_TRAIN_AND_FIT, role=Role.STATED),
    **under("INPUT", _INPUT),
    **under("DATASET", _DATASET),
    **under("DATALOADER", _DATALOADER),
    **under("MODEL", _MODEL),
    **under("OPTIM", optimizer_options(0.003, max_epoch=20)),
    **under("TRAIN", _TRAIN),
    **under("TEST", _TEST),
}


def role_of(key: str) -> Role:
    """The role of a key that a result names. Keys that we do not declare are a trainer's, or a Dassl dataset's."""
    if key in SHARED_OPTIONS:
        return SHARED_OPTIONS[key].role
    return Role.METHOD if key.startswith("TRAINER.") else Role.TASK


def short_key(key: str) -> str:
    """Without the trainer's node, which a row's name already tells."""
    return key.split(".", 2)[2] if key.startswith("TRAINER.") and key.count(".") > 1 else key
