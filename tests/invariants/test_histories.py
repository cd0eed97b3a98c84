"""Generated histories of a folder and its runs. After each command, the invariants are held against a fresh folder.

The test keeps its own account of which files are one image, which patient they are of, and which labels were given.
It never asks the product for any of that.
"""

import csv
import hashlib
import io
import itertools
import json
import os
import tempfile
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from unittest import mock

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from support import (
    COPY_FORMS,
    OWN,
    killed_at,
    quick_fit,
    run,
    same_weights,
    save,
    save_copy,
    scene,
    scores,
    signal_in_step,
    snapshot,
    train,
    write_table,
)

import semalign
from semalign.data import leakage
from semalign.data.duplicates import identities
from semalign.errors import SemAlignError
from semalign.evaluation.evaluator import Evaluation
from semalign.runs.run import Run

pytestmark = pytest.mark.slow

CLASSES, DOMAINS, TARGET = ["cat", "dog"], "abd", "d"
TRAINING = OWN | {"TRAINER.NAME": "ERM", "OPTIM.MAX_EPOCH": 2, "TRAIN.EPOCH_STEPS": 2, "DATALOADER.NUM_WORKERS": 0}
FIT_FLAGS = {
    "": [],
    "labels": ["--labels-per-class", 2],
    "sources": ["--source-domains", "a"],
    "seed": ["--seed", 2],
}
TRAIN_FLAGS = [[], ["--labels-per-class", 2], ["--classes", *reversed(CLASSES)]]
FIGURES = ["accuracy", "val_accuracy", "scored_on", "split", "num_labeled", "sources", "targets", "seed", "departures"]


@dataclass(frozen=True)
class File:
    image: int
    label: str  # that of its folder or its row; empty for none
    domain: str
    patient: str


class History:
    def __init__(self, home, has_table, has_target):
        self.home, self.has_table, self.has_target = home, has_table, has_target
        self.root, self.runs, self.numbers = home / "images", home / "runs", itertools.count()
        self.files, self.image_of_digest = {}, {}
        self.given = {"fit": {}, "train": {}}  # by run and image: the label, and the labels that its files had then
        self.fit_flags = None  # those of the stored fit
        self.learnt = {}  # by run: the images and the patients that it has learnt from
        for domain, label, _ in itertools.product(DOMAINS, CLASSES, range(5)):
            self.add(0, domain, label)

    # What happens to the files.

    def new_name(self, domain, label):
        return self.root / domain / (label or "unlabeled") / f"{next(self.numbers)}.png"

    def register(self, path, file):
        self.files[path.relative_to(self.root).as_posix()] = file
        self.image_of_digest[hashlib.sha256(path.read_bytes()).hexdigest()[:32]] = file.image

    def pick(self, number):
        return sorted(self.files)[number % len(self.files)]

    def add(self, number, domain, label, path=None):
        image, path = next(self.numbers), path or self.new_name(domain, label)
        patient = self.files[self.pick(number)].patient if number % 2 else f"p{image}"
        save(scene(CLASSES.index(label) if label else image, image), path)
        save(scene(CLASSES.index(label) if label else image, image), self.home / f"originals/{image}.png")
        self.register(path, File(image, label, domain, patient if self.has_table else ""))

    def copy(self, number, domain, label):
        file = self.files[self.pick(number)]
        label = file.label if number % 3 else label
        form = COPY_FORMS[number // 3 % len(COPY_FORMS)]
        path = save_copy(self.home / f"originals/{file.image}.png", self.new_name(domain, label), form)
        self.register(path, replace(file, label=label, domain=domain))

    def resize(self, number, *_):
        file = self.files[name := self.pick(number)]
        self.delete(number)
        self.register(save_copy(self.home / f"originals/{file.image}.png", self.root / name, "larger"), file)

    def move(self, number, domain, label):
        file, path = self.files.pop(name := self.pick(number)), self.new_name(domain, label)
        path.parent.mkdir(parents=True, exist_ok=True)
        self.register(
            (self.root / name).rename(path.with_suffix(Path(name).suffix)), replace(file, label=label, domain=domain)
        )

    def rename(self, number, *_):
        file = self.files[self.pick(number)]
        self.move(number, file.domain, file.label)

    def relabel(self, number, _, label):
        self.move(number, self.files[self.pick(number)].domain, label)

    def overwrite(self, number, *_):
        file = self.files[name := self.pick(number)]
        self.add(0, file.domain, file.label, self.root / name)

    def delete(self, number, *_):
        del self.files[name := self.pick(number)]
        (self.root / name).unlink()

    def move_everything(self, *_):
        self.root = self.root.rename(self.home / f"images{next(self.numbers)}")
        if self.runs.exists():
            self.runs = self.runs.rename(self.home / f"runs{next(self.numbers)}")

    # The test's own account.

    def own_labels(self, image):
        return {file.label for file in self.files.values() if file.image == image} - {""}

    def given_in_force(self, name):
        """A given label holds until the image's own folder or row says something new."""
        present = {file.image for file in self.files.values()}
        return {
            image: (label, then)
            for image, (label, then) in self.given[name].items()
            if image not in present or ((now := self.own_labels(image)) <= then and bool(now) == bool(then))
        }

    def learnt_by(self, folder):
        manifest = json.loads(Run(folder).file("images.json").read_text())
        rows = manifest["labeled"] + manifest["unlabeled"]
        patients = {self.files[row[0]].patient for row in rows} - {""}
        return {self.image_of_digest[row[3]] for row in rows} | patients

    def linked_to(self, learnt):
        """With every image and patient that today's files link to those."""
        linked = set(learnt)
        for _ in self.files:
            for file in self.files.values():
                linked |= {file.image, file.patient} - {""} if {file.image, file.patient} & linked else set()
        return linked

    def expected_target(self, name):
        """By path, the labels of the target's files that the run may be scored on."""
        given, linked = self.given_in_force(name), self.linked_to(self.learnt[name])
        files = {path: file for path, file in self.files.items() if file.domain == TARGET}
        labels = {path: given[file.image][0] if file.image in given else file.label for path, file in files.items()}
        return {
            path: label
            for path, label in labels.items()
            if label
            and files[path].image not in linked
            and {labels[other] for other in files if files[other].image == files[path].image} <= {label, ""}
        }

    # The commands, each with its checks.

    def data(self):
        if self.has_table:
            rows = [(path, file.label, file.domain, file.patient) for path, file in self.files.items()]
            write_table(self.root / "table.csv", rows, "path,label,domain,patient_id")
        return {"DATASET.TABLE": "table.csv"} if self.has_table else {}

    @contextmanager
    def fresh(self):
        """A new folder, with an empty cache."""
        folder = self.home / f"fresh{next(self.numbers)}"
        with mock.patch.dict(os.environ, {"SEMALIGN_CACHE": str(folder / "cache")}):
            yield folder / "run"

    @contextmanager
    def watching(self, name):
        """A refusal changes nothing. Otherwise, no scored file is linked to anything that the model has learnt from."""
        before, scored = snapshot(self.runs), []
        begin = Evaluation.__init__

        def spy(evaluation, *arguments):
            begin(evaluation, *arguments)
            scored.extend(item.path for item in evaluation.images.val + evaluation.images.test)

        try:
            with mock.patch.object(Evaluation, "__init__", spy):
                yield
        except SemAlignError:
            assert snapshot(self.runs) == before
            raise
        if name not in self.learnt:
            self.learnt[name] = self.learnt_by(self.runs / name)
        assert not {self.files[path].image for path in scored} & self.linked_to(self.learnt[name])

    def fresh_fit(self, flags, given):
        """The result and the weights of a first fit with these labels; or None, if it is refused."""
        rows = [(path, given[file.image][0] or "unlabeled") for path, file in self.files.items() if file.image in given]
        labels = ["--labels", write_table(self.home / "all labels.csv", rows)] if rows else []
        with self.fresh() as folder, suppress(SemAlignError):
            result = quick_fit(self.root, folder, *self.target_flags(), *flags, *labels, settings=self.data())
            return result, semalign.load(folder).classifier.state_dict()
        return None

    def draw_labels(self, number):
        """Up to three files of different images, each with a class or an empty label."""
        paths = {self.files[path].image: path for path in map(self.pick, [number, -1 - number % 10, 7 * number])}
        return [(path, [*CLASSES, *CLASSES, ""][(number + image) % 5]) for image, path in paths.items()]

    def give(self, name, labels):
        """The table for that run's --labels, and the account of what it gives."""
        table = write_table(self.home / f"{name}.csv", [(path, label or "unlabeled") for path, label in labels])
        return table, {(image := self.files[path].image): (label, self.own_labels(image)) for path, label in labels}

    def target_flags(self):
        return ["--target-domains", TARGET] if self.has_target else []

    def fit(self, number, flags="", labels=(), dies=False):
        """Only the first fit names the target and any flags of its own. Later ones rely on the stored settings."""
        folder, is_first = self.runs / "fit", self.fit_flags is None
        table, given = self.give("fit", labels)
        given = self.given_in_force("fit") | given
        words = [
            *(self.target_flags() if is_first else []),
            *FIT_FLAGS[flags],
            *(["--labels", table] if labels else []),
        ]
        expected = self.fresh_fit(FIT_FLAGS[flags if is_first else self.fit_flags], given)
        before = None if is_first else semalign.load(folder).result

        def command():
            return quick_fit(self.root, folder, *words, settings=self.data())

        if dies and not is_first:
            killed_at(number % 24, command)
            if semalign.load(folder).result == before:
                table.unlink()
                return self.check_fit_is_whole(before)
            self.learnt["fit"] = self.learnt_by(folder)
            with Run(folder).locked():
                pass
        else:
            try:
                with self.watching("fit"):
                    command()
                    self.learnt.pop("fit", None)
            except SemAlignError as error:
                is_another = not is_first and flags not in ("", self.fit_flags)
                would_lose_data = "holds a fit with" in str(error) and "other settings" not in str(error)
                assert expected is None or is_another or would_lose_data, error
                return None
            finally:
                table.unlink()
        assert is_first or flags in ("", self.fit_flags), "another experiment has replaced the fit"
        self.fit_flags, self.given["fit"] = flags if is_first else self.fit_flags, given
        model, (result, weights) = semalign.load(folder), expected
        assert {key: model.result[key] for key in FIGURES} == {key: result[key] for key in FIGURES}
        torch.testing.assert_close(model.classifier.state_dict(), weights, atol=1e-3, rtol=1e-3)
        return self.check_fit_is_whole(model.result)

    def check_fit_is_whole(self, result):
        """Its files are all of one fit, and no export of another lies beside them."""
        stored = Run(self.runs / "fit")
        assert len(json.loads(stored.file("images.json").read_text())["labeled"]) == result["split"]["labeled"]
        if (export := stored.path / "model.safetensors").exists():
            torch.testing.assert_close(*(semalign.load(each).classifier.state_dict() for each in (export, stored.path)))

    def fit_with_other_flags(self, number):
        self.fit(number, flags=list(FIT_FLAGS)[1 + number % 3])

    def fit_with_labels(self, number, dies=False):
        self.fit(number, labels=self.draw_labels(number), dies=dies)

    def kill_a_fit(self, number):
        self.fit_with_labels(number, dies=True)

    def train(self, number, stops=False, changes=None):
        """However it is broken off and its files are moved, it ends with the weights of an unbroken first run.

        Only the first run is given data flags and labels. Later ones rely on what it has stored.
        """
        folder, is_first = self.runs / "train", "train" not in self.learnt
        flags = []
        if is_first:
            table, self.given["train"] = self.give("train", self.draw_labels(number) if number % 5 < 3 else [])
            flags = [*TRAIN_FLAGS[number % 3], *(["--labels", table] if self.given["train"] else [])]
        task = TRAINING | self.data() | ({"DATASET.TARGET_DOMAINS": TARGET} if self.has_target else {})
        with suppress(SemAlignError), self.watching("train"), suppress(KeyboardInterrupt), ExitStack() as stack:
            if is_first:
                with self.fresh() as self.unbroken:
                    train(self.root, self.unbroken, {}, *flags, base=task)
            if stops:
                stack.enter_context(signal_in_step(number % 4))
            base = task if is_first else self.data()
            result = train(self.root, folder, {} if is_first else changes, *flags, base=base)
            assert is_first or not changes, "a finished run has passed over a setting"
            assert same_weights(folder, self.unbroken)
            if self.has_target and not is_first:
                self.check_score("train", result["scored_on"]["images"], result["accuracy"])
        if is_first:
            table.unlink()

    def stop_a_training(self, number):
        self.train(number, stops=True)

    def train_with_other_flags(self, number):
        self.train(number, changes=[{"OPTIM.LR": 0.1}, {"DATASET.NUM_LABELED": 8}, {"SEED": 3}][number % 3])

    def check_score(self, name, total, accuracy):
        expected = self.expected_target(name)
        predictions = semalign.load(self.runs / name).predict([self.root / path for path in expected])
        right = sum(each.label == label for each, label in zip(predictions, expected.values(), strict=True))
        assert (total, accuracy) == (len(expected), pytest.approx(100 * right / total) if total else None)

    def evaluate(self, number):
        for name in self.learnt:
            model = self.runs / name
            if number % 2:
                run("export", model)
                model /= "model.safetensors"
            table = ["--table", self.root / "table.csv"] if self.data() else []
            try:
                with self.watching(name):
                    card = scores(model, self.root, *table, *(["--target-domains", TARGET] if number % 3 else []))
            except SemAlignError as error:
                assert not (self.has_target and self.expected_target(name)), error
                continue
            assert not card["overlap_unknown"]
            if self.has_target or number % 3:
                self.check_score(name, card["total"], card["accuracy"])

    def report(self, _):
        results = [semalign.load(self.runs / name).result for name in self.learnt]
        if results := [each for each in results if each and each["accuracy"] is not None]:
            with redirect_stdout(io.StringIO()) as printed:
                run("report", self.runs, "--format", "csv")
            rows = {row["method"]: row for row in csv.DictReader(printed.getvalue().splitlines())}
            assert {label: float(row["mean"]) for label, row in rows.items()} == {
                each["label"]: round(each["accuracy"], 3) for each in results
            }
            for each in results:
                assert each["all_labels"] or int(rows[each["label"]]["num_labeled"]) >= each["split"]["labeled"]


NUMBERS = st.integers(0, 200)
CHANGES = [
    "copy",
    "copy",
    "add",
    "add",
    "resize",
    "move",
    "rename",
    "relabel",
    "overwrite",
    "delete",
    "move_everything",
]
COMMANDS = ["fit_with_labels", "fit", "fit_with_other_flags", "kill_a_fit", "train", "stop_a_training"]
COMMANDS += ["train_with_other_flags"]
CHANGE = st.tuples(st.sampled_from(CHANGES), NUMBERS, st.sampled_from(DOMAINS), st.sampled_from([*CLASSES, ""]))
# A step changes the files, runs a command that writes, changes them again, and looks at the runs.
STEP = st.tuples(st.lists(CHANGE, max_size=4), st.sampled_from(COMMANDS), NUMBERS, st.lists(CHANGE, max_size=1))
HISTORIES = {"has_table": st.booleans(), "has_target": st.sampled_from([True, True, False])}
HISTORIES["steps"] = st.lists(STEP, min_size=4, max_size=7)


def play(has_table, has_target, steps):
    with tempfile.TemporaryDirectory() as home:
        history = History(Path(home), has_table, has_target)
        for before, command, number, after in steps:
            for change, *arguments in before:
                getattr(history, change)(*arguments)
            getattr(history, command)(number)
            for change, *arguments in after:
                getattr(history, change)(*arguments)
            history.evaluate(number)
            history.report(number)


@given(**HISTORIES)
def test_after_any_history_a_command_gives_what_it_gives_in_a_fresh_folder(has_table, has_target, steps):
    play(has_table, has_target, steps)


def replacing_in_place(self):
    self._forget()
    yield self.path
    self._forget()


OWNERS = {
    "the finder of copies": mock.patch.object(identities, "find_duplicates", lambda *_, **__: {}),
    "the groups": mock.patch.object(identities, "_clusters", lambda images, _: images),
    "what a model has seen": mock.patch.object(leakage, "mark_seen_images", lambda dataset, *_: dataset),
    "the labels that a run keeps": mock.patch("semalign.data.folder.relabeling.Relabeling._apply_stored"),
    "the stored settings": mock.patch("semalign.fitting.config._stored", lambda _: {}),
    "the refusal of another experiment": mock.patch("semalign.fitting.fit.refuse_another_experiment"),
    "the whole replacement": mock.patch.object(Run, "replacing", contextmanager(replacing_in_place)),
    "the setting aside": mock.patch.object(Run, "move_to_outdated"),
}


@pytest.mark.skipif(settings().derandomize, reason="it takes minutes; add --hypothesis-profile long")
@pytest.mark.parametrize("owner", OWNERS)
def test_the_histories_find_a_fault_without(owner):
    search = settings(max_examples=100, phases=[Phase.generate], derandomize=True, report_multiple_bugs=False)
    with OWNERS[owner], pytest.raises(AssertionError):
        search(given(**HISTORIES)(play))()
