"""The keys that every trainer shares. The defaults are the SemAlign paper's settings."""

from semalign.config.option import AUTO, Option, under

TRANSFORMS = ("random_translation", "random_flip", "randaugment_fixmatch", "cutout", "normalize")
FIT = "fit"  # TRAINER.NAME of a model from frozen features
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
FIT_OPTIONS = under("TRAINER.FIT", PROMPT_OPTIONS)


def optimizer_options(learning_rate: float, max_epoch: int = 0) -> dict[str, Option]:
    """Dassl's OPTIM node. A `max_epoch` of 0 follows OPTIM.MAX_EPOCH."""
    return {
        "NAME": Option("sgd", "optimiser", choices=("sgd", "adam", "adamw")),
        "LR": Option(learning_rate, "learning rate at the start", minimum=0),
        "MAX_EPOCH": Option(max_epoch, "epochs; in a trainer's node, 0 follows this one", minimum=min(max_epoch, 1)),
        "WEIGHT_DECAY": Option(5e-4, "on every parameter", minimum=0),
        "MOMENTUM": Option(0.9, "of SGD", minimum=0, maximum=1),
        "SGD_NESTEROV": Option(False, "Nesterov momentum"),
        "ADAM_BETA1": Option(0.9, "of Adam", minimum=0, maximum=0.999999),
        "ADAM_BETA2": Option(0.999, "of Adam", minimum=0, maximum=0.999999),
        "LR_SCHEDULER": Option(
            "cosine",
            "stepped once an epoch; but cosine_steps falls to zero over the run's steps, and other nodes follow it",
            choices=("cosine", "cosine_steps", "single_step", "multi_step"),
        ),
        "STEPSIZE": Option((-1,), "epochs at which a step schedule drops", item=int),
        "GAMMA": Option(0.1, "factor of each drop", minimum=0),
        "WARMUP_EPOCH": Option(-1, "epochs of warm-up before the schedule starts"),
        "WARMUP_TYPE": Option("linear", "shape of the warm-up", choices=("linear", "constant")),
        "WARMUP_CONS_LR": Option(1e-5, "rate of a constant warm-up", minimum=0),
        "WARMUP_MIN_LR": Option(1e-5, "first rate of a linear warm-up", minimum=0),
    }


_INPUT = {
    "SIZE": Option(
        (224, 224),
        "height and width, or one number; pretrained weights bring theirs",
        item=int,
        minimum=8,
        maximum=2048,
    ),
    "TRANSFORMS": Option(("random_flip", "random_translation", "normalize"), "the weak view; the order is fixed"),
    "FIT": Option("crop", "what scoring and prediction see: the centre, or all as training does", ("crop", "whole")),
    "VALUE_RANGE": Option((), "black and white in deep images that declare no depth", item=float, follows_data=True),
    "PIXEL_MEAN": Option(
        (0.485, 0.456, 0.406), "of `normalize`, from 0 to 1; pretrained weights bring theirs", item=float
    ),
    "PIXEL_STD": Option((0.229, 0.224, 0.225), "likewise", item=float, minimum=1e-6),
    "RANDAUGMENT_N": Option(2, "operations for each image", minimum=0, maximum=100),
    "CUTOUT_N": Option(1, "holes for each image", minimum=0, maximum=100),
    "CUTOUT_LEN": Option(16, "side of a hole, in pixels", minimum=0),
}

_DATASET = {
    "NAME": Option("", "SSDGPACS, SSDGOfficeHome, SSDGDigitsDG, SSDGMiniDomainNet, SSDGFolder, or one of Dassl's"),
    "ROOT": Option("", "`--root`", changes_result=False),
    "SOURCE_DOMAINS": Option((), "`--source-domains`; empty means all but the target"),
    "TARGET_DOMAINS": Option((), "`--target-domains`"),
    "NUM_LABELED": Option(-1, "labels in all; -1 is 10 a class and domain on a benchmark, and all in a folder"),
    "SPLIT_SEED": Option(-1, "draws the labeled images; -1 is `SEED`", minimum=-1, maximum=2**32 - 1),
    "SPLIT_DIR": Option("", "where split files are, if not in the dataset's folder", changes_result=False),
    "PROTOCOL": Option(AUTO, "which defaults apply; auto is own for SSDGFolder", (AUTO, "own", "paper")),
    # How a folder is read is no part of a run's identity: the images and labels that come of it are.
    "LAYOUT": Option(
        AUTO, "SSDGFolder: what each level of folders is, as in `class/domain`", changes_result=False, follows_data=True
    ),
    "SUFFIXES": Option((), "SSDGFolder: take only files with these endings; empty is any image", changes_result=False),
    "TABLE": Option(
        "",
        "SSDGFolder: a table of path, label and domain, in place of the folders",
        changes_result=False,
        is_location=True,
        under_root=True,
    ),
    "COLUMNS": Option(
        (), "its columns of path, label, domain and part; empty seeks the usual names", changes_result=False
    ),
    "GROUP": Option(
        AUTO, "its column of groups, such as patients; auto seeks the usual names, none is none", changes_result=False
    ),
    "UNLISTED": Option(
        AUTO,
        "what becomes of the images under the root that it omits",
        choices=(AUTO, "unlabeled", "ignore"),
        changes_result=False,
    ),
    "MORE_LABELS": Option((), "SSDGFolder: tables whose labels lie over the others", changes_result=False),
    "CLASSES": Option((), "SSDGFolder: all the classes, where some have no label yet", changes_result=False),
    "LITERAL_LABELS": Option(False, "SSDGFolder: labels such as `-1` and `none` are classes", changes_result=False),
    "SEPARATE_COPIES": Option(False, "SSDGFolder: equal files have one label, and one side of every score"),
    "VAL_PERCENT": Option(0.1, "SSDGFolder: share of each source class held out", minimum=0, maximum=0.9),
    "VAL_EVERY_CLASS": Option(False, "SSDGFolder: also hold out an image of a class whose share rounds to none"),
    "LONG_TAIL": Option(1.0, "thin the sources' classes, the last to one in so many images", minimum=1),
    "WRONG_LABELS": Option(0.0, "give this share of the labeled images another class", minimum=0, maximum=1),
    "ALL_AS_UNLABELED": Option(False, "add the labeled images to the unlabeled pool"),
    "SKIP_UNREADABLE": Option(False, "leave out images that cannot be read, and record them"),
    "CACHE": Option(
        "auto", "keep decoded images on disk; auto: if they fit", ("auto", True, False), changes_result=False
    ),
}

_DATALOADER = {
    "TRAIN_X.BATCH_SIZE": Option(48, "labeled images in a step, shared among the sources", minimum=2),
    "TRAIN_X.SAMPLER": Option(
        "SeqDomainSampler",
        "a BatchNorm group for each source; RandomSampler pools them",
        choices=("SeqDomainSampler", "RandomSampler"),
        follows_data=True,
    ),
    "TRAIN_X.BALANCED": Option(False, "draw the classes equally, and give rare ones a wider margin", follows_data=True),
    "TRAIN_X.EVERY_LABEL": Option(False, "train on the labels that the split hides too, as a reference"),
    "TRAIN_U.SAME_AS_X": Option(True, "as many unlabeled images as labeled ones"),
    "TRAIN_U.BATCH_SIZE": Option(48, "unlabeled images in a step, when `SAME_AS_X` is off", minimum=1),
    "TEST.BATCH_SIZE": Option(100, "images in an evaluation pass", minimum=1, changes_result=False),
    "NUM_WORKERS": Option(4, "threads that decode images", minimum=0, maximum=256, changes_result=False),
}

_MODEL = {
    "BACKBONE.NAME": Option("resnet18", "`--backbone`: a timm name, or a Hugging Face id or folder"),
    "BACKBONE.PRETRAINED": Option(True, "start from `WEIGHTS`"),
    "BACKBONE.WEIGHTS": Option(
        "", "a timm name, a Hugging Face id or folder, or a file; empty follows `NAME`", is_location=True
    ),
    "BACKBONE.TRAINED_BLOCKS": Option(-1, "train only this many, the last; 0 freezes all, -1 none", minimum=-1),
    "BACKBONE.LAYER_DECAY": Option(1.0, "each block's rate, as a share of the next one's", minimum=0, maximum=1),
    "INIT_WEIGHTS": Option("", "a run folder, checkpoint or export to start from", is_location=True),
}

_TRAIN = {
    "MAX_STEPS": Option(0, "stop after this many steps, then evaluate; 0 is no limit", minimum=0),
    "PRECISION": Option("auto", "of the backbone in training; auto is fp32", choices=("auto", "fp32", "bf16", "fp16")),
    "COMPILE": Option("auto", "`torch.compile` the backbone; auto is off", choices=("auto", True, False)),
    "WINOGRAD": Option(
        "auto",
        "faster 3 × 3 convolutions for fp32 on a CPU; auto is on for x86",
        choices=("auto", True, False),
        changes_result=False,
    ),
    "COUNT_ITER": Option("train_u", "which stream measures an epoch", choices=("train_u", "train_x", "smaller_one")),
    "EPOCH_STEPS": Option(0, "steps in an epoch; 0 leaves it to `COUNT_ITER`", minimum=0, follows_data=True),
    "CHECKPOINT_SECONDS": Option(
        300.0, "also save within an epoch, this often; 0 is never", minimum=0, changes_result=False
    ),
    "CHECKPOINT_FREQ": Option(0, "also keep the checkpoint of every n-th epoch", changes_result=False),
    "PRINT_FREQ": Option(10, "steps between lines of the log", minimum=1, changes_result=False),
}

_TEST = {
    "PER_CLASS_RESULT": Option(False, "log each class's accuracy; `result.json` always has it", changes_result=False),
    "NO_TEST": Option(False, "train without evaluating, and write no result", changes_result=False),
    "SPLIT": Option("test", "val reports on the sources' held-out images", choices=("test", "val")),
}

SHARED_OPTIONS = {
    "SEED": Option(1, "`--seed`: decides the labels, the batches and the first weights", minimum=0, maximum=2**32 - 1),
    "OUTPUT_DIR": Option("./output", "`--output-dir`: the run folder", changes_result=False),
    "RESUME": Option("", "`--resume`: another run folder to carry on from", changes_result=False),
    "USE_CUDA": Option(True, "use the first visible GPU, if there is one", changes_result=False),
    "LABEL": Option("", "the run's row in tables; empty is the method's name", changes_result=False),
    "TRAINER.NAME": Option("SemAlign", "`--trainer`"),
    **under("INPUT", _INPUT),
    **under("DATASET", _DATASET),
    **under("DATALOADER", _DATALOADER),
    **under("MODEL", _MODEL),
    **under("OPTIM", optimizer_options(0.003, max_epoch=20)),
    **under("TRAIN", _TRAIN),
    **under("TEST", _TEST),
}
