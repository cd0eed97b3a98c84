"""Which modules may import which. docs/architecture.md shows the order of the folders, and pyproject.toml states it."""

import subprocess
import sys

import pytest
from support import REPOSITORY, quick_fit, run

FOR_TRAINING_OR_REPORTING = [
    *(f"semalign.{name}" for name in ("training", "methods", "augment", "setup", "evaluation", "fitting")),
    *(f"semalign.{name}" for name in ("figures", "reports", "sweeps", "benchmarking", "data.folder", "data.download")),
    *("tensorboard", "sklearn", "scipy", "matplotlib", "tabulate", "transformers", "gdown", "python_calamine"),
]


def python(*arguments):
    return subprocess.run([sys.executable, "-P", *arguments], cwd=REPOSITORY, capture_output=True, text=True)


def test_the_import_contracts_hold():
    linted = python("-c", "from importlinter.cli import lint_imports_command; lint_imports_command()", "--no-cache")
    assert linted.returncode == 0, linted.stdout + linted.stderr
    assert " 0 broken" in linted.stdout


@pytest.mark.slow
def test_loading_and_predicting_import_nothing_that_training_or_reporting_needs(images, trained, tmp_path):
    quick_fit(images, tmp_path / "fit")
    run("export", trained, "--output", tmp_path / "model.safetensors")
    script = (
        "import sys, semalign\n"
        "for model in sys.argv[2:]: assert semalign.load(model).predict(sys.argv[1])\n"
        "print(*sys.modules)"
    )
    done = python("-c", script, images / "d", trained, tmp_path / "fit", tmp_path / "model.safetensors")
    imported = done.stdout.split()
    assert "semalign.inference.predictor" in imported, done.stderr
    assert [name for name in FOR_TRAINING_OR_REPORTING if name in imported] == []


@pytest.mark.parametrize(
    "statement",
    [
        "from semalign import SemAlignError, fit, load, train",
        "from semalign.config.option import Option, without",
        "from semalign.losses import masked_cross_entropy",
        "from semalign.methods import Backbone, Batch, Method, PseudoLabels, RunSize, Step, Teacher",
        "from semalign.methods.semalign import prototypes, restyle",
        "from semalign.models.heads import Head, LinearHead",
        "from semalign.models.prompts import class_prompts",
    ],
)
def test_the_import_paths_that_released_docs_show_still_work(statement):
    exec(statement, names := {})
    assert statement.split()[-1] in names
