"""The config keys that all trainers have in common. The defaults are the SemAlign paper's settings.

`SHARED_OPTIONS` is the whole table, and each `help` text is a row of docs/config.md. A method declares its own keys in
its `options`.
"""

from semalign.config.option import AUTO, Option, Role, Scope, under, with_fields

TRANSFORMS = ("random_translation", "random_flip", "randaugment_fixmatch", "cutout", "normalize")
FOLDER = "SSDGFolder"  # the DATASET.NAME of the user's own images
FIT = "fit"  # the TRAINER.NAME of a model that `semalign fit` builds on frozen features
EXACT = "exact"  # the value of DATASET.SEPARATE_COPIES that counts only byte-identical files as duplicates

_TRAIN_AND_FIT = Scope.TRAIN | Scope.FIT
_EVERY_COMMAND = _TRAIN_AND_FIT | Scope.EVALUATE
_IMAGE_LOADING = _EVERY_COMMAND | Scope.DATA
READER_SCOPE = _IMAGE_LOADING | Scope.DASSL  # the scope of the keys that dataset readers honour

# Seven of CLIP's 80 prompt templates, as used by RISE, which the SemAlign paper cites.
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
    "TEMPLATES": Option(TEMPLATES, "Prompt templates, with `{}` for the class name."),
    "DESCRIPTIONS": Option(
        "", "A YAML file of sentences that describe each class, used instead of the templates.", is_location=True
    ),
}
FIT_OPTIONS = under("TRAINER.FIT", with_fields(PROMPT_OPTIONS, scope=Scope.FIT, refit_may_change=True))


_INPUT = {
    "SIZE": Option(
        (224, 224),
        "Input height and width in pixels, or one number for both. Pretrained weights set their own default.",
        item=int,
        minimum=8,
        maximum=2048,
        scope=_TRAIN_AND_FIT,
        role=Role.TASK,
    ),
    "INTERPOLATION": Option(
        "bilinear",
        "Interpolation for resizing images. Pretrained weights set their own default, except under the paper's "
        "protocol.",
        choices=("bilinear", "bicubic"),
        scope=_TRAIN_AND_FIT,
    ),
    "TRANSFORMS": Option(
        ("random_flip", "random_translation", "normalize"),
        "Transforms of the weakly augmented view. They apply in a fixed order, however they are listed.",
    ),
    "FIT": Option(
        "crop",
        "Whether evaluation and prediction use a centre crop, or the whole image resized as in training.",
        choices=("crop", "whole"),
        scope=_EVERY_COMMAND,
        role=Role.ROW,
    ),
    "VALUE_RANGE": Option(
        (),
        "The (min, max) pixel values of 16-bit or float images that state no bit depth.",
        item=float,
        depends_on_data=True,
        scope=_IMAGE_LOADING,
        role=Role.ROW,
        refit_may_change=True,
    ),
    "PIXEL_MEAN": Option(
        (0.485, 0.456, 0.406),
        "Per-channel mean for `normalize`, from 0 to 1. Pretrained weights set their own default.",
        item=float,
        scope=_TRAIN_AND_FIT,
    ),
    "PIXEL_STD": Option(
        (0.229, 0.224, 0.225),
        "Per-channel standard deviation for `normalize`, from 0 to 1. Pretrained weights set their own default.",
        item=float,
        minimum=1e-6,
        scope=_TRAIN_AND_FIT,
    ),
    "RANDAUGMENT_N": Option(2, "Number of RandAugment operations per image.", minimum=0, maximum=100),
    "CUTOUT_N": Option(1, "Number of Cutout holes per image.", minimum=0, maximum=100),
    "CUTOUT_LEN": Option(16, "Side length of a Cutout hole, in pixels.", minimum=0),
}

_TASK = {
    "NAME": Option(
        "",
        "The dataset: SSDGFolder for your own images, SSDGPACS, SSDGOfficeHome, SSDGDigitsDG, SSDGMiniDomainNet, "
        "or one of Dassl's.",
    ),
    "SOURCE_DOMAINS": Option((), "Domains to train on (`--source-domains`). Empty means all but the target domains."),
    "TARGET_DOMAINS": Option((), "Domains to keep out of training and evaluate on (`--target-domains`)."),
    "NUM_LABELED": Option(
        -1,
        "Total number of labeled images. -1 means 10 per class and source domain on a benchmark, and every label "
        "of your own images.",
    ),
}
_FOLDER_READER = {
    "LAYOUT": Option(
        AUTO, "What each level of folders stands for, such as `class/domain`. SSDGFolder only.", depends_on_data=True
    ),
    "SUFFIXES": Option((), "Read only files with these extensions; empty means any image. SSDGFolder only."),
    "TABLE": Option(
        "",
        "A table of paths, labels and domains, used instead of the folder names (`--table`). SSDGFolder only.",
        is_location=True,
        under_root=True,
    ),
    "COLUMNS": Option(
        (), "Names of the label table's path, label, domain and split columns. Empty looks for common names."
    ),
    "GROUP": Option(
        AUTO,
        "The label table's column of groups, such as patient ids. `auto` looks for common names; `none` uses no "
        "groups.",
    ),
    "UNLISTED": Option(
        AUTO,
        "Whether images that the label table does not list are used as unlabeled images or ignored.",
        choices=(AUTO, "unlabeled", "ignore"),
    ),
    "MORE_LABELS": Option(
        (), "Tables or run folders whose labels add to and override the others (`--labels`). SSDGFolder only."
    ),
    "CLASSES": Option(
        (), "The names of all classes, if some have no labeled image yet (`--classes`). SSDGFolder only."
    ),
    "LITERAL_LABELS": Option(False, "Treat labels such as `-1` and `none` as class names. SSDGFolder only."),
}
_READER = {
    **with_fields(_TASK, role=Role.STATED),
    # A run is identified by its images and labels, not by where they are or how their folder is read.
    **with_fields(_FOLDER_READER, for_folders=True, changes_result=False, role=Role.TASK),
    "ROOT": Option(
        "",
        "The folder of your own images, or the folder that contains the benchmarks (`--root`).",
        changes_result=False,
    ),
    "SPLIT_DIR": Option(
        "", "The folder of split files, if they are not in the dataset's folder.", changes_result=False
    ),
    "CACHE": Option(
        "auto",
        "Cache decoded images on disk. `auto` does so if there is enough space.",
        ("auto", True, False),
        changes_result=False,
    ),
    "SPLIT_SEED": Option(
        -1, "Seed for choosing which images are labeled. -1 uses `SEED`.", minimum=-1, maximum=2**32 - 1, role=Role.TASK
    ),
    "PROTOCOL": Option(
        AUTO,
        "Which defaults apply: the paper's, or those for your own images. `auto` means `own` for SSDGFolder, and "
        "otherwise `paper`.",
        (AUTO, "own", "paper"),
        role=Role.TASK,
    ),
    "SEPARATE_COPIES": Option(
        False,
        "Keep duplicate images from being in both training and evaluation, or under two labels. `exact` counts "
        "only byte-identical files as duplicates.",
        choices=(False, True, EXACT),
        role=Role.TASK,
        refit_may_change=True,
    ),
    "VAL_PERCENT": Option(
        0.1,
        "Fraction of each class in each source domain that is held out for validation. SSDGFolder only.",
        minimum=0,
        maximum=0.9,
        role=Role.TASK,
    ),
    "VAL_EVERY_CLASS": Option(
        False,
        "Also hold out an image of a class for which `VAL_PERCENT` rounds down to zero. SSDGFolder only.",
        role=Role.TASK,
    ),
    "LONG_TAIL": Option(
        1.0,
        "Simulate class imbalance with this ratio N: the rarest class keeps 1/N of its source images.",
        minimum=1,
        role=Role.AXIS,
    ),
    "WRONG_LABELS": Option(
        0.0,
        "Simulate label noise: give this fraction of the labeled images a random wrong class.",
        minimum=0,
        maximum=1,
        role=Role.AXIS,
    ),
}
_DATASET = {
    **with_fields(_READER, scope=READER_SCOPE),
    "ALL_AS_UNLABELED": Option(False, "Also use the labeled images as unlabeled images.", role=Role.TASK),
    "SKIP_UNREADABLE": Option(
        False,
        "Skip images that cannot be read, instead of stopping, and list them in the result.",
        scope=_IMAGE_LOADING,
        role=Role.TASK,
        refit_may_change=True,
    ),
}

_DATALOADER = {
    "TRAIN_X.BATCH_SIZE": Option(
        48, "Labeled images per step, divided among the source domains.", minimum=2, role=Role.BUDGET
    ),
    "TRAIN_X.SAMPLER": Option(
        "SeqDomainSampler",
        "How batches are drawn. `SeqDomainSampler` gives each source domain its own BatchNorm group; "
        "`RandomSampler` pools the domains.",
        choices=("SeqDomainSampler", "RandomSampler"),
        depends_on_data=True,
    ),
    "TRAIN_X.BALANCED": Option(
        False,
        "Sample all classes equally often, and favour rare classes by logit adjustment after training.",
        depends_on_data=True,
    ),
    "TRAIN_X.EVERY_LABEL": Option(
        False, "Also train on the labels that the split hides, as a fully supervised reference.", role=Role.ROW
    ),
    "TRAIN_U.SAME_AS_X": Option(True, "Use the labeled batch size for the unlabeled images too.", role=Role.BUDGET),
    "TRAIN_U.BATCH_SIZE": Option(
        48,
        "Unlabeled images per step, if `SAME_AS_X` is False.",
        minimum=1,
        only_if=("SAME_AS_X", False),
        role=Role.BUDGET,
    ),
    "TEST.BATCH_SIZE": Option(
        100, "Batch size for evaluation.", minimum=1, changes_result=False, scope=Scope.TRAIN | Scope.EVALUATE
    ),
    "NUM_WORKERS": Option(
        4, "Number of threads that decode images.", minimum=0, maximum=256, changes_result=False, scope=_EVERY_COMMAND
    ),
}

_BACKBONE = {
    "NAME": Option("resnet18", "The backbone (`--backbone`): a timm model name, or a Hugging Face id or folder."),
    "PRETRAINED": Option(True, "Start from pretrained weights instead of random ones."),
    "WEIGHTS": Option(
        "",
        "The pretrained weights: a timm model name, a Hugging Face id or folder, or a file. Empty means the "
        "default for `NAME`.",
        is_location=True,
    ),
}
_MODEL = {
    **under("BACKBONE", with_fields(_BACKBONE, scope=_TRAIN_AND_FIT, role=Role.TASK)),
    "BACKBONE.TRAINED_BLOCKS": Option(
        -1, "Fine-tune the last N blocks. 0 freezes the backbone; -1 trains all of it.", minimum=-1
    ),
    "BACKBONE.LAYER_DECAY": Option(
        1.0,
        "Layer-wise learning rate decay: each block's learning rate is this fraction of the next block's.",
        minimum=0,
        maximum=1,
    ),
    "INIT_WEIGHTS": Option(
        "",
        "A run folder, checkpoint or exported model to take the initial weights from.",
        is_location=True,
        role=Role.TASK,
    ),
}

_TRAIN = {
    "MAX_STEPS": Option(
        0, "Stop training after this many steps, and then evaluate. 0 means no limit.", minimum=0, role=Role.BUDGET
    ),
    "PRECISION": Option(
        "auto",
        "Numeric precision of the backbone. `auto` means fp32 for training, and for `fit` bf16 where the hardware "
        "supports it.",
        choices=("auto", "fp32", "bf16", "fp16"),
        scope=_TRAIN_AND_FIT,
        role=Role.STATED,
        refit_may_change=True,
    ),
    "COMPILE": Option(
        "auto",
        "Compile the backbone with `torch.compile`. `auto` means False.",
        ("auto", True, False),
        role=Role.STATED,
    ),
    "WINOGRAD": Option(
        "auto",
        "Use faster Winograd 3 × 3 convolutions for fp32 on a CPU. `auto` turns them on for x86.",
        choices=("auto", True, False),
        changes_result=False,
    ),
    "COUNT_ITER": Option(
        "train_u",
        "Whether an epoch is one pass over the unlabeled images (`train_u`), the labeled ones (`train_x`), or "
        "whichever takes fewer steps.",
        choices=("train_u", "train_x", "smaller_one"),
        only_if=("EPOCH_STEPS", 0, AUTO),
        role=Role.BUDGET,
    ),
    "EPOCH_STEPS": Option(
        0, "Steps per epoch. With 0, `COUNT_ITER` decides.", minimum=0, depends_on_data=True, role=Role.BUDGET
    ),
    "CHECKPOINT_SECONDS": Option(
        300.0,
        "Seconds between checkpoints within an epoch. 0 saves only at the end of each epoch.",
        minimum=0,
        changes_result=False,
    ),
    "CHECKPOINT_FREQ": Option(
        0, "Also keep the checkpoint of every N-th epoch. 0 keeps only the latest.", changes_result=False
    ),
    "PRINT_FREQ": Option(10, "Steps between progress lines in the log.", minimum=1, changes_result=False),
}

_TEST = {
    "PER_CLASS_RESULT": Option(
        False,
        "Log the accuracy of each class. `result.json` always has it.",
        changes_result=False,
        scope=_EVERY_COMMAND,
    ),
    "NO_TEST": Option(False, "Train without evaluating, and write no result.", changes_result=False, is_stored=False),
    "SPLIT": Option(
        "test",
        "The split to report accuracy on. `val` means the held-out images of the source domains.",
        ("test", "val"),
        scope=_EVERY_COMMAND,
        role=Role.TASK,
    ),
}


def optimizer_options(learning_rate: float, max_epoch: int = 0) -> dict[str, Option]:
    """Return the keys of one optimiser and its schedule, as in Dassl's OPTIM node.

    Args:
        learning_rate: The default of LR.
        max_epoch: The default of MAX_EPOCH. 0 means the value of OPTIM.MAX_EPOCH.
    """
    with_sgd = ("NAME", "sgd")
    with_adam = ("NAME", "adam", "adamw")
    with_step_schedule = ("LR_SCHEDULER", "single_step", "multi_step")
    return {
        "NAME": Option("sgd", "The optimiser.", choices=("sgd", "adam", "adamw")),
        "LR": Option(learning_rate, "Initial learning rate.", minimum=0),
        "MAX_EPOCH": Option(
            max_epoch,
            "Number of epochs. In a trainer's own optimiser node, 0 means `OPTIM.MAX_EPOCH`.",
            minimum=min(max_epoch, 1),
            role=Role.BUDGET if max_epoch else Role.METHOD,
        ),
        "WEIGHT_DECAY": Option(5e-4, "Weight decay, applied to every parameter.", minimum=0),
        "MOMENTUM": Option(0.9, "Momentum of SGD.", minimum=0, maximum=1, only_if=with_sgd),
        "SGD_NESTEROV": Option(False, "Use Nesterov momentum with SGD.", only_if=with_sgd),
        "ADAM_BETA1": Option(0.9, "Decay rate of Adam's first moment.", minimum=0, maximum=0.999999, only_if=with_adam),
        "ADAM_BETA2": Option(
            0.999, "Decay rate of Adam's second moment.", minimum=0, maximum=0.999999, only_if=with_adam
        ),
        "LR_SCHEDULER": Option(
            "cosine",
            "Learning rate schedule, updated once per epoch. `cosine_steps` instead decays to zero step by step, and "
            "becomes the default of the trainer's other optimisers too.",
            choices=("cosine", "cosine_steps", "single_step", "multi_step"),
        ),
        "STEPSIZE": Option(
            (-1,),
            "Epochs at which `multi_step` lowers the learning rate, or the period of `single_step`. -1 means never.",
            item=int,
            only_if=with_step_schedule,
        ),
        "GAMMA": Option(
            0.1,
            "Factor by which `single_step` and `multi_step` multiply the learning rate.",
            minimum=0,
            only_if=with_step_schedule,
        ),
        "WARMUP_EPOCH": Option(-1, "Epochs of learning rate warm-up before the schedule starts. -1 or 0 means none."),
        "WARMUP_TYPE": Option(
            "linear",
            "Whether the learning rate rises linearly or stays constant during the warm-up.",
            choices=("linear", "constant"),
        ),
        "WARMUP_CONS_LR": Option(
            1e-5, "Learning rate during a constant warm-up.", minimum=0, only_if=("WARMUP_TYPE", "constant")
        ),
        "WARMUP_MIN_LR": Option(
            1e-5, "Learning rate at the start of a linear warm-up.", minimum=0, only_if=("WARMUP_TYPE", "linear")
        ),
    }


SHARED_OPTIONS = {
    "SEED": Option(
        1,
        "Random seed for the choice of labeled images, the batches and the initial weights (`--seed`).",
        minimum=0,
        maximum=2**32 - 1,
        scope=READER_SCOPE & ~Scope.EVALUATE,
        role=Role.STATED,
    ),
    "OUTPUT_DIR": Option(
        "./output",
        "The run folder, for the checkpoint, log and result (`--output-dir`).",
        changes_result=False,
        scope=_TRAIN_AND_FIT,
        is_stored=False,
    ),
    "RESUME": Option("", "Another run folder to resume from (`--resume`).", changes_result=False, is_stored=False),
    "USE_CUDA": Option(True, "Use the first visible GPU, if there is one.", changes_result=False, scope=_IMAGE_LOADING),
    "LABEL": Option(
        "",
        "The name of the run's row in reports. Empty means the method's name.",
        changes_result=False,
        scope=_TRAIN_AND_FIT,
    ),
    "TRAINER.NAME": Option("SemAlign", "The training method (`--trainer`).", scope=_TRAIN_AND_FIT, role=Role.STATED),
    **under("INPUT", _INPUT),
    **under("DATASET", _DATASET),
    **under("DATALOADER", _DATALOADER),
    **under("MODEL", _MODEL),
    **under("OPTIM", optimizer_options(0.003, max_epoch=20)),
    **under("TRAIN", _TRAIN),
    **under("TEST", _TEST),
}


def role_of(key: str) -> Role:
    """Return a key's role in reports. A key that is not declared here belongs to a trainer or to a Dassl dataset."""
    if key in SHARED_OPTIONS:
        return SHARED_OPTIONS[key].role
    return Role.METHOD if key.startswith("TRAINER.") else Role.TASK


def short_key(key: str) -> str:
    """Drop the trainer's node from a key, for a row that names the trainer anyway: TRAINER.ERM.X becomes X."""
    return key.split(".", 2)[2] if key.startswith("TRAINER.") and key.count(".") > 1 else key
