"""The stored model is the trained one, or the run is refused; and what else a user's method is held to."""

import json
import random
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from support import ENGINES, TRAINERS, config, make_folder, refusal, same_weights, train, train_arguments

import semalign
from semalign.data.registry import read_dataset
from semalign.methods.code_digest import code_digest
from semalign.setup.build import build_method
from semalign.training.model_check import ModelCheck
from semalign.training.trainer import Trainer

pytestmark = pytest.mark.slow

METHODS = """
import copy
import random
from types import SimpleNamespace

import torch
from torch import nn
from torch.nn import functional as F

from semalign.methods import Step, Teacher
from semalign.methods.dgwm import DGWM, ModulatedHead
from semalign.methods.fixmatch import FixMatch
from semalign.methods.freematch import FreeMatch
from semalign.models.heads import Head, LinearHead, Readout


def zero_linear(width):
    layer = nn.Linear(width, width, bias=False)
    nn.init.zeros_(layer.weight)
    return layer


def mix_style(maps):
    return maps + random.random() * maps[torch.randperm(len(maps))].mean((2, 3), keepdim=True)


class Base(FixMatch):
    head_class = LinearHead

    def __init__(self, backbone, class_names, cfg):
        super().__init__(backbone, class_names, cfg)
        self.adapter = zero_linear(backbone.width)
        self.change(backbone.network)

    def change(self, network):
        pass

    def build_head(self):
        return self.head_class(self.backbone.width, self.num_classes)


class Mlp(Base):
    class head_class(LinearHead):
        def __init__(self, width, classes):
            super().__init__(width, classes)
            self.hidden = nn.Sequential(nn.Linear(width, width), nn.ReLU())

        def forward(self, features):
            return super().forward(self.hidden(features))


class MlpWithReadout(Base):
    class head_class(Mlp.head_class):
        def readout(self):
            return Readout(self.weight, self.bias)


class ZeroAdapterInHead(Base):
    class head_class(Mlp.head_class):
        def forward(self, features):
            return F.linear(features + self.hidden(features), self.weight, self.bias)

    def change(self, network):
        self.head.hidden = zero_linear(self.backbone.width)


class Negated(Base):
    class head_class(LinearHead):
        def forward(self, features):
            return -super().forward(features)


class NoWeight(Base):
    class head_class(Head):
        def __init__(self, width, classes):
            super().__init__()
            self.forward = nn.Linear(width, classes).forward


class NoHead(Base):
    head_class = nn.Linear


class WrongShape(Base):
    def build_head(self):
        return LinearHead(self.backbone.width, self.num_classes + 1)


class InstanceNorm(Base):
    def change(self, network):
        network.layer1.register_forward_hook(lambda _, __, maps: F.instance_norm(maps))


class HookOnStudent(FreeMatch):
    def before_training(self, size):
        InstanceNorm.change(self, self.backbone.network)


class HookOnTeacher(FreeMatch):
    def before_training(self, size):
        InstanceNorm.change(self, self.teacher.backbone.network)


class LoraHook(Base):
    def change(self, network):
        network.register_forward_hook(lambda _, __, features: features + self.adapter(features))


class Activation(Base):
    def change(self, network):
        network.act1 = nn.GELU()


class Wrapped(Base):
    def change(self, network):
        network.layer1 = nn.Sequential(network.layer1, nn.Dropout())


class OtherBackbone(Base):
    def change(self, network):
        self.backbone = nn.Sequential(self.backbone)


class InFeatures(Base):
    def features(self, view):
        features = super().features(view)
        return features + self.adapter(features)


class InSampledLogits(Base):
    def sampled_logits(self, features):
        return super().sampled_logits(features + self.adapter(features))


class InStep(Base):
    def step(self, batch):
        features = self.features(batch.labeled(batch.weak))
        return Step({"supervised": self.supervised_loss(batch, features + self.adapter(features))})


class InRandomFeatures(InFeatures):
    def features(self, view):
        return F.dropout(super().features(view))


class OwnClassifier(Base):
    def change(self, network):
        self.classifier = nn.Linear(self.backbone.width, self.num_classes)

    def sampled_logits(self, features):
        return self.classifier(features)


class OwnClassifierWithTeacher(OwnClassifier):
    def before_training(self, size):
        self.teacher = Teacher(self, 0.9)

    def after_step(self, batch):
        self.teacher.update(self)

    def tested_model(self):
        return self.teacher


class OwnClassifierWithPenalty(OwnClassifier):
    def step(self, batch):
        penalty = 1e-4 * sum(each.square().sum() for each in self.parameters())
        return Step(super().step(batch).losses | {"penalty": penalty})


class LateAdapter(InStep):
    def step(self, batch):
        return super().step(batch) if batch.step else FixMatch.step(self, batch)


class Supervised(Base):
    def change(self, network):
        self.after = nn.Linear(self.num_classes, self.num_classes)
        self.register_buffer("rotation", torch.eye(self.backbone.width).roll(1, 0))
        self.register_buffer("confusion", torch.eye(self.num_classes) + 0.1)

    def step(self, batch):
        logits = self.logits(self.features(batch.labeled(batch.weak)))
        return Step({"supervised": F.cross_entropy(logits.flatten(0, 1), batch.labels.flatten())})


class AfterHead(Supervised):
    def logits(self, features):
        return self.after(self.head(features))


class FixedAfterHead(Supervised):
    def step(self, batch):
        return Step(self.settled(super().step(batch).losses) | {"penalty": self.head.weight.square().sum()})

    def logits(self, features):
        return self.head(features) @ self.confusion


class Projected(Supervised):
    def logits(self, features):
        return self.sampled_logits(features @ self.rotation)


class ProjectedInSampledLogits(Base):
    change = Supervised.change

    def sampled_logits(self, features):
        return self.head(F.linear(features, self.rotation))


class TrainingOnlyAdapter(Base):
    def features(self, view):
        features = super().features(view)
        return self.adapter(features) if self.training else features


class TrainingOnlyAdapterOnFrozen(TrainingOnlyAdapter):
    def change(self, network):
        self.backbone.freeze_all_but_last(0)


class LabelNoise(Supervised):
    def logits(self, features):
        return (self.head(features).softmax(-1) @ self.confusion).log()


class MixedImages(Supervised):
    def logits(self, features):
        images = features.shape[1]
        return self.head((torch.eye(images) + 0.1 * torch.rand(images, images)) @ features)


class CorrelatedNoise(Supervised):
    def logits(self, features):
        return self.head(features + torch.randn_like(features) @ self.rotation)


class LearnedTemperature(Supervised):
    def logits(self, features):
        return self.head(features) * self.after.bias[0].exp()


class SecondClassifier(OwnClassifierWithPenalty):
    def step(self, batch):
        logits = F.linear(self.features(batch.labeled(batch.weak)), self.head.weight, self.head.bias)
        own = self.settled({"head": F.cross_entropy(logits.flatten(0, 1), batch.labels.flatten())})
        return Step(super().step(batch).losses | own)


class LateHook(Base):
    def after_step(self, batch):
        if batch.step == 1:
            InstanceNorm.change(self, self.backbone.network)


class MixStyle(Base):
    def change(self, network):
        network.layer1.register_forward_hook(lambda layer, _, maps: mix_style(maps) if layer.training else maps)


class Dropout(Base):
    def features(self, view):
        return F.dropout(super().features(view))


class LearnedAugmentation(Base):
    def features(self, view):
        features = super().features(view)
        return features + self.adapter(features) if self.training else features


class LearnedAugmentationOnFrozen(LearnedAugmentation):
    change = TrainingOnlyAdapterOnFrozen.change


class LearnedNoise(Base):
    def sampled_logits(self, features):
        return self.head(features + self.adapter(features).sigmoid() * torch.randn_like(features))


class LogitAdjustment(Base):
    def sampled_logits(self, features):
        return self.head(features) + torch.arange(self.num_classes)


class SecondBranch(InStep):
    def step(self, batch):
        plain = self.supervised_loss(batch, self.features(batch.labeled(batch.weak)))
        return Step(super().step(batch).losses | {"plain": plain})


class Temperature(Base):
    class head_class(LinearHead):
        def forward(self, features):
            return super().forward(features) / 0.1


class Declared(Base):
    class head_class(Mlp.head_class):
        forward_is_training_only = True


class LikeDGWM(Base):
    class head_class(ModulatedHead):
        forward_is_training_only = False  # as in a copy of that head from an earlier release


class OnDGWM(DGWM):
    pass


class Merged(InStep):
    def tested_model(self):
        head = copy.deepcopy(self.head)
        head.weight.data += (head.weight @ self.adapter.weight).detach()
        return SimpleNamespace(backbone=self.backbone, head=head)


class TestsOwnClassifier(OwnClassifier):
    def change(self, network):
        self.classifier = self.build_head()

    def tested_model(self):
        return SimpleNamespace(backbone=self.backbone, head=self.classifier)


class Stateful(SecondBranch):
    def change(self, network):
        self.calls, self.seen = 0, []
        self.register_buffer("total", torch.zeros(()))

    def features(self, view):
        self.calls += 1
        self.seen.append(random.random())
        self.total += torch.rand(())
        return super().features(view)

    def step(self, batch):
        weight = 1 / (1 + self.calls + sum(self.seen) + self.total.item())
        return Step({name: weight * loss for name, loss in super().step(batch).losses.items()})


class UnknownView(Base):
    views = ("weak", "strong", "strong2")


class RepeatedView(Base):
    views = ("weak", "strong", "strong")


class StringView(Base):
    views = "weak"


class MissingView(Base):
    views = ("weak",)
"""


@pytest.fixture(scope="module")
def trainer(tmp_path_factory):
    """The settings that choose one of the methods above."""
    path = tmp_path_factory.mktemp("methods") / "changed.py"
    path.write_text(METHODS)
    return lambda name: {"TRAINER.NAME": f"{path}:{name}"}


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        *[(name, "different logits from") for name in ("Mlp", "MlpWithReadout", "ZeroAdapterInHead", "Negated")],
        *[(name, "A hook or") for name in ("InstanceNorm", "HookOnStudent", "HookOnTeacher", "LoraHook", "Activation")],
        ("NoWeight", "has no `weight`"),
        ("NoHead", "has no `readout`"),
        ("WrongShape", "to 3 classes"),
        ("Wrapped", "network.layer1.0.0.conv1.weight"),
        ("OtherBackbone", "by a Sequential"),
        ("InFeatures", "InFeatures.features changes"),
        ("InSampledLogits", "pass through adapter.weight"),
        *[(name, f"{name}.views is") for name in ("UnknownView", "RepeatedView", "StringView")],
    ],
)
def test_a_refusal_before_training_writes_nothing(images, trainer, tmp_path, name, cause):
    assert cause in refusal(train, images, tmp_path / "run", trainer(name))
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("Mlp", "different logits from"),
        ("InStep", "pass through adapter.weight"),
        ("InRandomFeatures", "pass through adapter.weight"),
        ("OwnClassifier", "never `self.head`"),
        ("OwnClassifierWithTeacher", "never `self.head`"),
        ("LateHook", "A hook or"),
        ("MissingView", "reads a view"),
    ],
)
def test_no_checkpoint_of_a_differing_model_is_written(images, trainer, tmp_path, name, cause, engine):
    assert cause in refusal(train, images, tmp_path, trainer(name), engine=engine)
    assert not list(tmp_path.rglob("*.pt"))


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("AfterHead", "logits pass through after.weight"),
        ("FixedAfterHead", "logits pass through confusion"),
        ("Projected", "features that pass through rotation"),
        ("ProjectedInSampledLogits", "features that pass through rotation"),
        ("TrainingOnlyAdapter", "features that pass through adapter.weight"),
        ("TrainingOnlyAdapterOnFrozen", "features that pass through adapter.weight"),
        ("LateAdapter", "features that pass through adapter.weight"),
        ("OwnClassifierWithPenalty", "trains classifier.weight but never `self.head`"),
    ],
)
def test_a_step_needs_a_direct_path_through_the_head(images, trainer, tmp_path, name, cause):
    assert cause in refusal(train, images, tmp_path, trainer(name) | {"OPTIM.MAX_EPOCH": 1})
    assert not list(tmp_path.rglob("*.pt"))


@pytest.mark.parametrize("name", ["Mlp", "ZeroAdapterInHead", "InstanceNorm", "LoraHook"])
def test_two_classes_are_enough_to_show_a_difference(trainer, tmp_path, name):
    images = make_folder(tmp_path / "images", classes=("cat", "dog"))
    refusal(train, images, tmp_path / "run", trainer(name) | {"DATASET.NUM_LABELED": 12})
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "name",
    [
        *("MixStyle", "Dropout", "LearnedAugmentation", "LearnedNoise", "LogitAdjustment", "SecondBranch"),
        *("Temperature", "Declared", "LikeDGWM", "OnDGWM", "Merged", "TestsOwnClassifier"),
        *("LabelNoise", "MixedImages", "CorrelatedNoise", "LearnedTemperature", "SecondClassifier"),
        "LearnedAugmentationOnFrozen",
    ],
)
def test_a_valid_method_trains(images, trainer, tmp_path, name, said):
    assert train(images, tmp_path, trainer(name))["steps"] == 6
    assert said().count("testing uses its `readout`") == (name == "LikeDGWM")


@pytest.mark.parametrize(
    "changes",
    [
        *({"TRAINER.NAME": name} for name in TRAINERS),
        {"TRAINER.NAME": "StyleMatch", "TRAINER.STYLEMATCH.INFERENCE_MODE": "ensemble"},
        {"TRAINER.NAME": "UPLM", "TRAINER.UPLM.CLASSIFIER": "stochastic", "DATALOADER.TRAIN_X.BALANCED": True},
        {"TRAINER.NAME": "FreeMatch", "TRAIN.PRECISION": "bf16", "INPUT.SIZE": 64},
        "Stateful",
    ],
    ids=str,
)
def test_the_check_changes_no_weight(images, trainer, tmp_path, changes):
    changes = (trainer(changes) if isinstance(changes, str) else changes) | {"OPTIM.MAX_EPOCH": 1}
    train(images, tmp_path / "checked", changes | {"TRAIN.CHECKPOINT_SECONDS": 1e-9})
    with mock.patch("semalign.training.trainer.ModelCheck", autospec=ModelCheck) as unchecked:
        unchecked.return_value.tracing.side_effect = lambda steps, last: steps
        train(images, tmp_path / "unchecked", changes)
    assert same_weights(tmp_path / "checked", tmp_path / "unchecked")


def test_the_check_leaves_the_generators_and_the_modes(images, trainer, tmp_path):
    cfg = config(images, trainer("Stateful") | {"OUTPUT_DIR": tmp_path})
    run = Trainer(cfg, read_dataset(cfg), "builtin")
    run.method.backbone.network.layer1.eval()

    def state():
        modes = [module.training for module in run.method.modules()]
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist(), modes

    before = state()
    run.model_check.before_training()
    run.model_check.before_checkpoint()
    assert state() == before


@pytest.mark.parametrize(
    ("name", "changes", "expected"),
    [
        *[(name, {}, name in ("FBCSA", "DGWM", "StyleMatch")) for name in TRAINERS],
        ("StyleMatch", {"TRAINER.STYLEMATCH.APPLY_STY": False}, False),
        ("UPCSC", {"TRAINER.UPCSC.APPLY_STY": True}, True),
    ],
)
def test_which_methods_need_domains(images, name, changes, expected):
    assert build_method(config(images, {"TRAINER.NAME": name} | changes), ["cat", "dog"]).needs_domains is expected


def test_shipped_methods_have_no_code_digest():
    assert {code_digest(name) for name in [*TRAINERS, "Distill"]} == {""}


def test_a_method_that_was_moved_into_the_package_counts_as_a_users(images, tmp_path):
    package = shutil.copytree(Path(semalign.__file__).parent, tmp_path / "semalign")
    file = package / "methods" / "moved.py"
    file.write_text("from semalign.methods.erm import ERM\n\n\nclass Moved(ERM):\n    pass\n")
    arguments = train_arguments(images, tmp_path / "run", {"TRAINER.NAME": "Moved", "OPTIM.MAX_EPOCH": 1})
    command = [sys.executable, "-m", "semalign.tools", "train", *arguments]  # which finds the copy in its folder first

    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    digest = json.loads((tmp_path / "run" / "result.json").read_text())["method_files"]["code"]
    file.write_text(file.read_text().replace("pass", "views = ('weak', 'plain')"))
    again = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert f"the method's code was {digest}, now" in again.stderr
