"""A GPU's path without a GPU: steps on torch's meta device, and stand-ins for GPUs that cannot be used."""

import os
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import yaml
from support import STUDY, TINY, TRAINERS, config, refusal, run, train
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import semalign
from semalign.benchmarking.gpu_launches import count_launches
from semalign.data.images.preprocessing import Preprocessing
from semalign.data.loading.store import ImageStore, StorageOptions
from semalign.data.registry import read_dataset
from semalign.methods import Method, Step
from semalign.setup.build import build_backbone
from semalign.setup.resolve import run_config
from semalign.utils.devices import CPU, check_precision, choose_device

pytestmark = pytest.mark.slow

META = torch.device("meta")
GPU = {"USE_CUDA": True}
without_gpu = pytest.mark.skipif(torch.accelerator.is_available(), reason="this machine's GPU works")


def launches(images, tmp_path, changes):
    cfg = run_config(STUDY, {"DATASET.ROOT": images, "OUTPUT_DIR": tmp_path}, changes)
    return count_launches(cfg, read_dataset(cfg))


class TypesOnTheDevice(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, operation, _, arguments=(), options=None):
        result = operation(*arguments, **options or {})
        self.seen |= {each.dtype for each in tree_leaves(result) if isinstance(each, torch.Tensor) and each.is_meta}
        return result


OTHER_READINGS = {"K_PER_DOMAIN": True, "UNLABELED_ONLY": True, "SA_TARGET": "soft", "MASK_CON": False}
VARIANTS = [
    *({"TRAINER.NAME": name} for name in TRAINERS),
    {f"TRAINER.SEMALIGN.{key}": value for key, value in OTHER_READINGS.items()},
    {"TRAINER.NAME": "UPCSC", "TRAINER.UPCSC.APPLY_STY": True, "TRAINER.UPCSC.CLASSIFIER": "stochastic"},
    {"MODEL.BACKBONE.NAME": "test_vit", "INPUT.SIZE": 32, "OPTIM.NAME": "adamw"},
]


@pytest.mark.parametrize("changes", VARIANTS, ids=lambda changes: str(next(iter(changes.values()))).split(":")[-1])
def test_a_step_leaves_nothing_on_the_cpu_reads_nothing_back_and_needs_no_float64(images, tmp_path, changes):
    with TypesOnTheDevice() as types:
        assert launches(images, tmp_path, changes).host_copies < 30
    assert torch.float32 in types.seen
    assert not types.seen & {torch.float64, torch.complex128}


def test_the_papers_step_keeps_its_budget_of_launches(images, tmp_path):
    changes = {"MODEL.BACKBONE.NAME": "resnet18", "DATALOADER.TRAIN_X.BATCH_SIZE": 48, "INPUT.SIZE": 64}
    operations, host_copies = launches(images, tmp_path, changes)
    assert 500 < operations < 1300
    assert 10 < host_copies < 30


def step_that(change):
    class Careless(Method):
        def step(self, batch):
            return Step({"loss": change(self.head(self.features(batch.weak))).sum()})

    return {"TRAINER.NAME": "Careless"}


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda logits: logits * torch.ones(3), "left on the CPU"),
        (lambda logits: logits @ torch.ones(3, 3), "left on the CPU"),
        (lambda logits: logits * logits.max().item(), "read a value back"),
        (lambda logits: logits if logits.any() else -logits, "read a value back"),
        (lambda logits: logits.cpu(), "read a value back"),
        (lambda logits: logits[logits > 0], "read a value back"),
    ],
    ids=range(6),
)
def test_a_step_that_would_fail_or_stall_is_caught(images, tmp_path, change, cause):
    assert cause in refusal(launches, images, tmp_path, step_that(change))


def test_each_operation_and_each_copy_counts_once_and_a_view_does_not(images, tmp_path):
    def detour(logits):
        with torch.no_grad():
            logits.flatten()[:3].add(torch.ones(3).to(logits.device)).exp()
        return logits

    plain, longer = (launches(images, tmp_path, step_that(change)) for change in (lambda logits: logits, detour))
    assert (longer.operations - plain.operations, longer.host_copies - plain.host_copies) == (3, 1)


def test_evaluation_turns_tf32_off_and_training_leaves_it():
    backbone, seen = build_backbone(config("")).to(META), []
    backbone.network.register_forward_hook(lambda *_: seen.append(torch.backends.cudnn.allow_tf32))
    for is_training in (False, True):
        backbone.train(is_training)(torch.empty(2, 3, 16, 16, device=META))
    assert seen == [False, True]


@pytest.mark.parametrize(("name", "major"), [("Tesla T4", 7), ("A100", 8)])
def test_bf16_is_refused_where_it_is_only_emulated(monkeypatch, name, major):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(name=name, major=major))
    monkeypatch.setattr(torch.cuda, "_check_bf16_tensor_supported", lambda _: True)
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    assert torch.cuda.is_bf16_supported()
    if major < 8:
        assert "Tesla T4 has no bf16" in refusal(check_precision, torch.device("cuda"), "bf16")
    else:
        check_precision(torch.device("cuda"), "bf16")


@pytest.mark.parametrize("is_apples", [False, True])
def test_apples_gpu_gets_contiguous_maps_and_a_pass_for_each_group(monkeypatch, is_apples):
    """The meta device stands in for it. A CPU's kernels, unlike meta's, show the layout that follows for the maps."""
    if is_apples:
        monkeypatch.setattr("semalign.models.backbone._NEEDS_CONTIGUOUS_MAPS", ("meta",))
    method = torch.nn.Sequential(build_backbone(config("")))
    (backbone,) = method.to(META)
    backbone.accelerate("fp32", compile=False)
    assert backbone.shares_passes != is_apples
    assert all(parameter.is_contiguous() for parameter in backbone.parameters()) == is_apples

    if is_apples:
        monkeypatch.setattr("semalign.models.backbone._NEEDS_CONTIGUOUS_MAPS", ("cpu",))
    backbone, are_contiguous = build_backbone(config("")), set()
    for norm in (layer for layer in backbone.modules() if isinstance(layer, torch.nn.BatchNorm2d)):
        norm.register_forward_pre_hook(lambda _, inputs: are_contiguous.add(inputs[0].is_contiguous()))
    for is_training in (False, True):
        backbone.train(is_training)(torch.rand(2, 64, 64, 3).permute(0, 3, 1, 2))
    assert are_contiguous == {is_apples}


def test_fp16_is_refused_on_apples_gpu():
    assert "Apple's GPUs. Use fp32" in refusal(check_precision, torch.device("mps"), "fp16")


def test_pixels_go_to_the_gpu_in_chunks_and_come_back_the_same(images, monkeypatch):
    dataset = read_dataset(config(images))
    store = ImageStore(dataset, dataset.train, Preprocessing((256, 256)), StorageOptions(CPU, True, 1))
    items = dataset.train[::-5]
    from_disk = store.load(items)
    monkeypatch.setattr("semalign.data.loading.store._CHUNK", 2)
    tracemalloc.start()  # it sees NumPy's memory, which is on the CPU, and not torch's
    store._resident = store._moved(store._shards)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 5 * np.prod(from_disk.shape[1:])
    store._shards = []
    assert torch.equal(store.load(items), from_disk)


@pytest.fixture
def sweep(images, tmp_path):
    grid = {"trainers": ["ERM"], "datasets": ["folder"], "targets": ["d"], "settings": TINY | {"TRAIN.MAX_STEPS": 1}}
    (tmp_path / "sweep.yaml").write_text(yaml.safe_dump(grid))
    flags = [tmp_path / "sweep.yaml", "--root", images, "--output-dir", tmp_path / "out", "--engine", "builtin"]
    return lambda *pairs: run("sweep", *flags, *pairs)


@pytest.fixture
def unseen_gpu(tmp_path, monkeypatch):
    tool = tmp_path / "bin/nvidia-smi"
    tool.parent.mkdir()
    tool.write_text("#!/bin/sh\necho 'GPU 0: GeForce RTX 5090 (UUID: GPU-0)'\n")
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tool.parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@without_gpu
def test_a_gpu_that_torch_does_not_see_is_named_before_any_training(images, tmp_path, unseen_gpu, sweep, capsys, said):
    warning = "cannot use GPU 0: GeForce RTX 5090, so this runs on the CPU. Install a build of torch"
    run_folder = tmp_path / "run"
    train(images, run_folder, GPU | {"TRAIN.MAX_STEPS": 1})
    log = (run_folder / "log.txt").read_text()
    assert log.index(warning) < log.index("epoch [1/")
    said()
    sweep("USE_CUDA", True)
    assert warning in capsys.readouterr().err


@without_gpu
def test_there_is_no_gpu_warning_if_the_cpu_was_chosen(unseen_gpu, monkeypatch, said):
    assert choose_device(use_gpu=False) == CPU
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert choose_device(use_gpu=True) == CPU
    assert said() == ""


OFFERS_A_GPU = """
import torch
torch.accelerator.is_available = lambda: True
torch.accelerator.device_count = lambda: 1
torch.accelerator.current_accelerator = lambda *_, **__: torch.device("cuda")
"""


@pytest.fixture
def broken_gpu(tmp_path, monkeypatch):
    """torch offers one, here and in the processes that we start, and the first use of it fails."""
    for module in ("semalign.utils.devices", "semalign.sweeps.local"):
        monkeypatch.setattr(f"{module}.available_gpus", lambda: [torch.device("cuda", 0)])
    (tmp_path / "sitecustomize.py").write_text(OFFERS_A_GPU)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))


@without_gpu
def test_a_gpu_that_fails_is_refused_before_anything_is_written(images, trained, tmp_path, broken_gpu, sweep):
    messages = [
        refusal(train, images, tmp_path / "run", GPU),
        refusal(sweep, "USE_CUDA", True),
        refusal(semalign.load, trained),
    ]
    assert all("cannot use the GPU cuda" in each and "USE_CUDA False" in each for each in messages)
    assert not (tmp_path / "run").exists()
    assert not (tmp_path / "out/folder").exists()
