"""What a user's method may keep between steps, and that all of it resumes."""

import copy

import pytest
import torch
from support import ENGINES, config, read, same_weights, signal_in_step, train

import semalign
from semalign.inference.checkpoint import read_checkpoint
from semalign.methods import Batch, PseudoLabels, Step, Teacher, find_method
from semalign.setup.build import build_backbone
from semalign.training.logging import EpochMeter
from semalign.training.trainer import Trainer

METHODS = """
import random
import torch
from semalign.methods import Method, Step, Teacher
from semalign.methods.fbcsa import FBCSA


class Remembering(Method):
    def __init__(self, backbone, class_names, cfg):
        super().__init__(backbone, class_names, cfg)
        self.teacher = Teacher(self, 0.9)

    def before_training(self, size):
        self.register_buffer("guesses", torch.rand(size.images, self.num_classes))
        self.register_buffer("steps_seen", torch.zeros(size.steps))

    def step(self, batch):
        self.guesses[batch.indices] += random.random() * self.teacher(batch.weak).softmax(-1)
        logits = self.sampled_logits(self.features(batch.strong))
        return Step({"guessed": (logits.softmax(-1) - self.guesses[batch.indices]).square().mean()})

    def after_step(self, batch):
        self.teacher.update(self)
        self.steps_seen[batch.step] += 1

    def tested_model(self):
        return self.teacher


class Forgetting(FBCSA):
    def before_epoch(self, labeled_batches):
        super().before_epoch(labeled_batches)
        self.weight = 1 + random.random()

    def step(self, batch):
        return Step({name: self.weight * loss for name, loss in super().step(batch).losses.items()})
"""


@pytest.fixture(scope="module")
def methods(tmp_path_factory):
    path = tmp_path_factory.mktemp("methods") / "stateful.py"
    path.write_text(METHODS)
    return path


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(("name", "resumes_at"), [("Remembering", 5), ("Forgetting", 3)])
@pytest.mark.slow
def test_state_resumes_exactly(images, methods, tmp_path, name, resumes_at, engine):
    changes = {"TRAINER.NAME": f"{methods}:{name}", "TRAIN.CHECKPOINT_SECONDS": 1e-9}
    train(images, tmp_path / "whole", changes)
    with signal_in_step(4), pytest.raises(KeyboardInterrupt):
        train(images, tmp_path / "broken", changes, engine=engine)
    assert read_checkpoint(tmp_path / "broken")["step"] == resumes_at
    train(images, tmp_path / "broken", changes, engine=engine)
    assert same_weights(tmp_path / "whole", tmp_path / "broken")


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.slow
def test_freematch_learns_and_resumes(images, tmp_path, engine):
    changes = {"TRAINER.NAME": "FreeMatch", "OPTIM.MAX_EPOCH": 12}
    changes |= {"TRAINER.FREEMATCH.MOMENTUM": 0.9, "TRAINER.FREEMATCH.DECAY": 0.8}
    changes |= {"DATALOADER.TRAIN_X.SAMPLER": "SeqDomainSampler"}
    result = train(images, tmp_path / "whole", changes)
    first, *_, last = result["history"]
    assert 1 / 3 < first["global_threshold"] < last["global_threshold"]
    assert (result["accuracy"], min(epoch["keep_rate"] for epoch in result["history"]) < 100) == (100, True)
    with signal_in_step(7), pytest.raises(KeyboardInterrupt):
        train(images, tmp_path / "broken", changes, engine=engine)
    train(images, tmp_path / "broken", changes, engine=engine)
    assert same_weights(tmp_path / "whole", tmp_path / "broken")


def test_pseudo_labels_take_a_threshold_for_each_class_and_can_be_sliced():
    pseudo = PseudoLabels(torch.tensor([[[0.7, 0.3], [0.7, 0.3], [0.2, 0.8]]]).log(), torch.tensor([0.6, 0.9]))
    part = Batch(labels=torch.zeros(1, 1), scale=1).unlabeled(pseudo)
    assert (pseudo.mask.tolist(), part.mask.tolist()) == ([[True, True, False]], [[True, False]])
    assert (part.labels.tolist(), part.probabilities.shape) == ([[0, 1]], (1, 2, 2))


def test_a_statistic_counts_as_it_was_in_its_step():
    meter, running = EpochMeter(), torch.tensor(0.0)
    for _ in range(3):
        meter.add(None, Step({"loss": torch.tensor(1.0)}, None, {"running": running}), torch.tensor(1.0), None)
        running += 1
    meter.read()
    assert meter.summary()["running"] == 1


@pytest.mark.slow
def test_the_teacher_is_what_is_stored(images, methods, tmp_path):
    train(images, tmp_path, {"TRAINER.NAME": f"{methods}:Remembering"})
    state, classifier = read_checkpoint(tmp_path)["method"], semalign.load(tmp_path).classifier
    assert state["steps_seen"].tolist() == [1] * 6
    for stored, name in [(classifier.weight, "head.weight"), (classifier.backbone.network.conv1[0].weight, None)]:
        name = name or "backbone.network.conv1.0.weight"
        assert torch.equal(stored, state[f"teacher.{name}"])
        assert not torch.equal(stored, state[name])


@pytest.mark.parametrize("decay", [0, 0.6, 0.999, 1])
@pytest.mark.slow
def test_the_teacher_is_the_weighted_mean_of_the_students_so_far(decay):
    cfg = config("", {"TRAINER.NAME": "ERM"})
    student = find_method("ERM")(build_backbone(cfg), ["cat", "dog"], cfg).double()
    teacher, students = Teacher(student, decay), []
    for _ in range(4):
        student.train().backbone(255 * torch.rand(4, 3, 16, 16))
        for parameter in student.parameters():
            parameter.data += 0.1 * torch.randn_like(parameter)
        teacher.update(student)
        students.append(copy.deepcopy(student.state_dict()))
    weights = [decay**3, decay**2, decay, 1]
    for name in ("head.bias", "backbone.network.bn1.weight", "backbone.network.bn1.running_var"):
        expected = sum(weight * each[name] for weight, each in zip(weights, students, strict=True)) / sum(weights)
        torch.testing.assert_close(teacher.state_dict()[name], expected)
    assert not any(module.training for module in teacher.train().modules())


@pytest.mark.parametrize("changes", [{}, {"DATASET.ALL_AS_UNLABELED": True}, {"DATASET.NUM_LABELED": -1}])
@pytest.mark.slow
def test_indices_name_the_images_of_a_batch(images, tmp_path, changes):
    changes = changes | {"TRAINER.NAME": "StyleMatch", "DATASET.TARGET_DOMAINS": "d", "OUTPUT_DIR": tmp_path}
    cfg = config(images, changes)
    training = Trainer(cfg, read(images, {"DATASET.NUM_LABELED": 18} | changes), "builtin")
    items, batches = training.dataset.train, training.loop.batches
    for batch in [batch for batch, _ in batches.for_epoch(1, range(3, 6))] + list(batches.labeled_pass(1, 3)):
        named = [items[index] for index in batch.indices.flatten()]
        assert torch.equal(training.pixels.train.load(named), batch.plain.flatten(0, 1))
        assert batch.labeled(batch.indices).max() < len(training.dataset.split.labeled)
