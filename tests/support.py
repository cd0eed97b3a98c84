"""Tiny datasets, and ways to run the commands on them."""

import importlib
import importlib.util
import io
import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image, PngImagePlugin

from semalign.data.benchmarks import BENCHMARKS
from semalign.data.images.decode import open_image
from semalign.data.registry import read_dataset
from semalign.errors import SemAlignError
from semalign.inference.checkpoint import read_checkpoint
from semalign.setup.resolve import build_config
from semalign.training.optim import Optimizers
from semalign.utils.log import capture_log

REPOSITORY = Path(__file__).parent.parent
FIXTURES = Path(__file__).parent / "fixtures"
TRAINERS = ["ERM", "FixMatch", "StyleMatch", "FBCSA", "DGWM", "UPCSC", "FullMatch", "FreeMatch", "UPLM", "SemAlign"]
COMMAND = [sys.executable, "-m", "semalign.tools"]

HAS_DASSL = importlib.util.find_spec("dassl") is not None
needs_dassl = pytest.mark.skipif(not HAS_DASSL, reason="no checkout of Dassl.pytorch is on PYTHONPATH")
ENGINES = ["builtin", pytest.param("dassl", marks=needs_dassl)]

# A step takes milliseconds, and nothing is downloaded.
TINY = {
    "DATASET.NAME": "SSDGFolder",
    "MODEL.BACKBONE.NAME": "test_resnet",
    "MODEL.BACKBONE.PRETRAINED": False,
    "INPUT.SIZE": 16,
    "INPUT.CUTOUT_LEN": 4,
    "DATALOADER.TRAIN_X.BATCH_SIZE": 12,
    "OPTIM.MAX_EPOCH": 2,
    "TRAIN.COUNT_ITER": "train_u",
    "USE_CUDA": False,
    "TRAINER.SEMALIGN.PROTOTYPES": "random",
}
STUDY = TINY | {"DATASET.TARGET_DOMAINS": "d", "DATASET.NUM_LABELED": 18}
# Long enough to learn, with all that follows from the data left to it.
OWN = {key: value for key, value in TINY.items() if key != "TRAIN.COUNT_ITER"} | {"OPTIM.MAX_EPOCH": 6}


def picture(label, rng, side=20):
    """Noise around a colour that tells the class."""
    colour = 60 + 130 * (np.arange(3) == label % 3)
    return Image.fromarray((colour + rng.integers(-50, 50, (side, side, 3))).astype(np.uint8))


def scene(label, seed, side=48):
    """Blotches on a colour that tells the class. Unlike noise, they survive resizing and compression."""
    blotches = picture(label, np.random.default_rng(seed), side=8)
    return blotches.resize((side, side), Image.Resampling.BICUBIC)


COPY_FORMS = ["bytes", "metadata", "bmp", "smaller", "larger", "jpeg"]


def save_copy(original, stem, form):
    """Save the same image again in one of COPY_FORMS, at `stem` with a suffix. Returns its path."""
    path = stem.with_suffix({"bytes": original.suffix, "bmp": ".bmp", "jpeg": ".jpg"}.get(form, ".png"))
    path.parent.mkdir(parents=True, exist_ok=True)
    if form == "bytes":
        return shutil.copy(original, path)
    with Image.open(original) as image:
        side = round(image.width * {"smaller": 2 / 3, "larger": 2}.get(form, 1))
        text = PngImagePlugin.PngInfo()
        text.add_text("Comment", stem.name)
        image.resize((side, side), Image.Resampling.LANCZOS).save(path, quality=90, pnginfo=text)
    return path


def make_scenes(root, domains="abd", classes=("cat", "dog"), each=10, seed=0):
    for domain, (label, name), number in itertools.product(domains, enumerate(classes), range(each)):
        save(scene(label, [seed, label, number, *domain.encode()]), root / domain / name / f"{number}.png")
    return root


def save(image, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path)


def make_folder(root, domains="abcd", classes=("cat", "dog", "fox"), each=6, unlabeled=0, seed=0):
    rng = np.random.default_rng(seed)
    for domain in domains:
        for label, name in enumerate(classes):
            for number in range(each):
                save(picture(label, rng), root / domain / name / f"{number}.png")
        for number in range(unlabeled):
            save(picture(number, rng), root / domain / "unlabeled" / f"{number}.png")
    return root


def make_oblongs(root, domains="abd", each=12):
    """48 x 16, with the class at both ends and nothing in the centre."""
    rng = np.random.default_rng(0)
    for domain in domains:
        for label, name in enumerate(["cat", "dog"]):
            for number in range(each):
                image = picture(label, rng, 48).crop((0, 0, 48, 16))
                image.paste((128, 128, 128), (12, 0, 36, 16))
                save(image, root / domain / name / f"{number}.png")
    return root


def copy(root, source, destination):
    (root / destination).parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(root / source, root / destination)


CLASS_NAMES = {
    "pacs": ["dog", "elephant", "giraffe", "guitar", "horse", "house", "person"],
    "officehome": (FIXTURES / "layouts/office_home_classes.txt").read_text().split(),
    "digitsdg": list("0123456789"),
    "minidomainnet": (FIXTURES / "layouts/mini_domainnet_classes.txt").read_text().split(),
}


def make_miniature(root, key):
    """A benchmark's real layout and names, with two training images and one more for each domain and class."""
    benchmark, rng = next(each for each in BENCHMARKS.values() if each.key == key), np.random.default_rng(0)
    folder, is_listed = root / benchmark.folder, key in ("pacs", "minidomainnet")
    for domain in benchmark.domains:
        for part, numbers in [("train", [0, 1]), ("val", [2])]:
            lines = []
            for label, name in enumerate(CLASS_NAMES[key]):
                for number in numbers:
                    path = (
                        f"{domain}/{name}/{number:06}.jpg" if is_listed else f"{domain}/{part}/{name}/{number:06}.jpg"
                    )
                    save(picture(label, rng), folder / benchmark.image_folder / path)
                    lines.append(f"{path} {label + (key == 'pacs')}\n")
            if is_listed:
                (folder / benchmark.list_folders[0]).mkdir(exist_ok=True)
                (folder / benchmark.list_folders[0] / benchmark.list_names[part].format(domain)).write_text(
                    "".join(lines)
                )
    return root


def pairs(settings):
    return [str(word) for pair in settings.items() for word in pair]


def config(root, changes=None, base=STUDY):
    return build_config(base, {"DATASET.ROOT": root}, changes or {})


def read(root, changes=None):
    return read_dataset(config(root, changes, base=OWN))


def read_image(path, value_range=()):
    with open_image(path, value_range) as shown:
        return shown.image.copy()


def paths(items):
    return {item.path for item in items}


def run(tool, *arguments):
    """A command, in this process."""
    with capture_log():
        importlib.import_module(f"semalign.tools.{tool}").main([str(word) for word in arguments])


def run_released(commit, code, script, argument, cwd):
    """Run a script on the code of an earlier commit, which is unpacked into `code`; or skip, without that history."""
    parts = ["tools", "configs", "trainers", "datasets"]
    archive = subprocess.run(["git", "archive", commit, "src", *parts], cwd=REPOSITORY, capture_output=True)
    if archive.returncode:
        pytest.skip(f"this checkout does not have commit {commit}")
    subprocess.run(["tar", "-x", "-C", code], input=archive.stdout, check=True)
    for name in parts:
        (code / name).rename(code / "src/semalign" / name)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(code / "src"), os.environ.get("PYTHONPATH", "")])}
    subprocess.run([sys.executable, "-c", script, json.dumps(argument)], cwd=cwd, env=environment, check=True)


def spawn(tool, *arguments, **options):
    """A command, in a process of its own."""
    return subprocess.run([*COMMAND, tool, *map(str, arguments)], capture_output=True, text=True, **options)


def train_arguments(root, output, changes=None, *flags, engine="builtin", base=STUDY):
    words = ["--engine", engine, "--root", root, "--output-dir", output, *flags, *pairs(base | (changes or {}))]
    return [str(word) for word in words]


def train(root, output, *more, **options):
    """The run's result, if it wrote one."""
    run("train", *train_arguments(root, output, *more, **options))
    return json.loads((output / "result.json").read_text()) if (output / "result.json").exists() else None


@contextmanager
def signal_in_step(step, number=signal.SIGINT):
    """The signal comes in the middle of that step of any run."""
    set_learning_rates = Optimizers.set_learning_rates

    def signal_first(self, at, timeline):
        if at == step:
            signal.raise_signal(number)
        set_learning_rates(self, at, timeline)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
    try:
        with mock.patch.object(Optimizers, "set_learning_rates", signal_first):
            yield
    finally:
        signal.signal(signal.SIGINT, before)


# A fit in a fraction of a second. Random filters tell colours apart.
QUICK_FIT = {"MODEL.BACKBONE.NAME": "test_resnet", "MODEL.BACKBONE.PRETRAINED": False, "INPUT.SIZE": 16}
QUICK_FIT |= {"TRAIN.PRECISION": "fp32", "USE_CUDA": False}


def quick_fit(root, output, *flags, settings=None):
    """The fit's result."""
    run("fit", root, "--output-dir", output, *flags, *pairs(QUICK_FIT | (settings or {})))
    return json.loads((output / "result.json").read_text())


def scores(*arguments):
    """What `semalign evaluate` prints, as JSON."""
    with redirect_stdout(io.StringIO()) as printed:
        run("evaluate", *arguments[:2], "--format", "json", *arguments[2:])
    return json.loads(printed.getvalue())


def write_table(path, rows, header="path,label"):
    path.write_text("\n".join([header, *(",".join(map(str, row)) for row in rows)]) + "\n")
    return path


def killed_at(operation, action):
    """Run the action in a process that dies, with no clean-up, before that renaming of a file. Says if it died."""
    if (child := os.fork()) == 0:
        count = itertools.count()

        def dying(rename):
            return lambda *paths: os._exit(9) if next(count) == operation else rename(*paths)

        try:
            Path.replace, Path.rename = dying(Path.replace), dying(Path.rename)
            action()
        finally:
            os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 9


def evaluate(run_folder, *arguments, engine="builtin"):
    run("train", "--engine", engine, "--eval-only", "--model-dir", run_folder, *arguments)


def share_right(model, folder):
    """Of `predict`, in percent, on images that lie in a folder of their class."""
    predictions = model.predict(folder)
    return 100 * sum(each.label == each.path.parent.name for each in predictions) / len(predictions)


def refusal(action, *arguments, **options):
    """The message, which must be of a line or two."""
    with pytest.raises(SemAlignError) as caught:
        action(*arguments, **options)
    assert str(caught.value).count("\n") <= 1
    return str(caught.value)


def same_weights(first, second, but=()):
    a, b = (read_checkpoint(folder)["method"] for folder in (first, second))
    a, b = ({key: value for key, value in each.items() if key not in but} for each in (a, b))
    return a.keys() == b.keys() and all(torch.equal(torch.as_tensor(a[key]), torch.as_tensor(b[key])) for key in a)


def copy_released_runs(written, folder):
    """The runs, to change, beside links to their inputs."""
    for path in written.iterdir():
        if path.name in ("finished", "broken"):
            shutil.copytree(path, folder / path.name)
        else:
            (folder / path.name).symlink_to(path)


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


_PEERS = {
    "Dassl.pytorch": "dassl/engine/trainer.py",
    "ssdg-benchmark": "configs/trainers/StyleMatch/ssdg_pacs_v4.yaml",
    "FBC-SA": "trainers/FBCSA.py",
    "DGWM": "trainers/DGWM.py",
    "UPCSC": "trainers/UPCSC.py",
    "Semi-supervised-learning": "semilearn/algorithms/freematch/freematch.py",
    "UPLM": "models/ema_comments.py",
    "DomainBed": "domainbed/model_selection.py",
}


def checkout(name):
    """An official repository, or a skip."""
    found = [Path(entry) for entry in sys.path if Path(entry, _PEERS[name]).exists()]
    if not (found and HAS_DASSL):
        pytest.skip(f"checkouts of {name} and Dassl.pytorch are not on PYTHONPATH")
    return found[0]
