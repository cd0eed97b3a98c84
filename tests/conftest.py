import json
import os
import shutil
import string
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings
from support import CLASS_NAMES, make_folder, make_miniature, train

from semalign.models.adain import AdaIN
from semalign.utils.log import capture_log

# The generated tests are seeded and quick. `--hypothesis-profile long` draws new cases, and many more.
settings.register_profile("long", deadline=None, suppress_health_check=list(HealthCheck), max_examples=200)
settings.register_profile("quick", settings.get_profile("long"), max_examples=15, derandomize=True)


def pytest_configure(config):
    if not config.getoption("--hypothesis-profile"):
        settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def _isolated(tmp_path_factory):
    os.environ["SEMALIGN_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    # Weights are compared across processes, and the thread count decides the order of sums.
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


@pytest.fixture
def said(capsys):
    """Returns what has been printed or logged since it was last called."""
    with capture_log():
        yield lambda: "".join(capsys.readouterr())


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("SEMALIGN_DATA"):
        pytest.skip("SEMALIGN_DATA does not name a folder with the real PACS")
    return Path(os.environ["SEMALIGN_DATA"]).absolute()


@pytest.fixture(scope="session")
def adain_weights(tmp_path_factory):
    """Random, scaled so that the output depends on the input."""
    folder = tmp_path_factory.mktemp("weights")
    torch.manual_seed(0)
    adain = AdaIN()
    for layer in adain.modules():
        if isinstance(layer, torch.nn.Conv2d):
            torch.nn.init.kaiming_normal_(layer.weight)
    torch.save(adain.encoder.state_dict(), folder / "vgg_normalised.pth")
    torch.save(adain.decoder.state_dict(), folder / "decoder.pth")
    return folder


@pytest.fixture(scope="session")
def images(tmp_path_factory, adain_weights):
    """Four domains of three classes, shared among tests: not to be changed."""
    root = make_folder(tmp_path_factory.mktemp("images"))
    (root / "weights").symlink_to(adain_weights)
    return root


@pytest.fixture
def own_images(images, tmp_path):
    """A copy, to change."""
    return shutil.copytree(images, tmp_path / "images", symlinks=True)


@pytest.fixture(scope="session")
def miniatures(tmp_path_factory, adain_weights):
    root = tmp_path_factory.mktemp("benchmarks")
    for key in CLASS_NAMES:
        make_miniature(root, key)
    (root / "weights").symlink_to(adain_weights)
    return root


@pytest.fixture(scope="session")
def trained(images, tmp_path_factory):
    """A finished SemAlign run that has learnt its classes: not to be changed."""
    folder = tmp_path_factory.mktemp("trained")
    train(images, folder, {"OPTIM.MAX_EPOCH": 6, "TRAIN.CHECKPOINT_FREQ": 3})
    return folder


@pytest.fixture(scope="session")
def tiny_clip(tmp_path_factory):
    """The real CLIP classes, with random weights and letters for tokens."""
    from transformers import CLIPConfig, CLIPModel, CLIPTokenizer

    folder = tmp_path_factory.mktemp("clip")
    letters = string.ascii_lowercase + "."
    tokens = [*letters, *(f"{letter}</w>" for letter in letters), "<|startoftext|>", "<|endoftext|>"]
    (folder / "vocab.json").write_text(json.dumps({token: number for number, token in enumerate(tokens)}))
    (folder / "merges.txt").write_text("#version: 0.2\n")
    small = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    words = {"vocab_size": len(tokens), "bos_token_id": len(tokens) - 2, "eos_token_id": len(tokens) - 1}
    torch.manual_seed(0)
    model = CLIPModel(
        CLIPConfig(
            text_config=small | words, vision_config=small | {"image_size": 32, "patch_size": 16}, projection_dim=12
        )
    )
    model.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text('{"size": 32}')
    return folder, model.eval(), CLIPTokenizer.from_pretrained(folder)
