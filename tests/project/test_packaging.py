import os
import re
import shutil
import subprocess
import sys
import zipfile

import pytest
from support import REPOSITORY, STUDY, pairs

pytestmark = pytest.mark.slow


def test_from_a_wheel_outside_the_checkout_train_finds_the_shipped_configs(images, tmp_path):
    left_out = shutil.ignore_patterns(".*", "*.egg-info", "output", "build", "results", "__pycache__")
    source = tmp_path / "source"
    for name in ("src", "trainers", "datasets", "configs", "tools"):
        shutil.copytree(REPOSITORY / name, source / name, ignore=left_out)
    for name in ("setup.py", "pyproject.toml", "requirements.txt", "README.md", "LICENSE"):
        shutil.copy(REPOSITORY / name, source)
    build = "from setuptools.build_meta import build_wheel; build_wheel('..')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {name.split("/")[0].split("-")[0] for name in wheel.namelist()} == {"semalign"}
        assert {"semalign/figures/templates/base.html", "semalign/configs/trainers/StyleMatch/v3.yaml"} <= set(
            wheel.namelist()
        )
        wheel.extractall(tmp_path / "installed")
    command = [sys.executable, "-m", "semalign.tools", "train", "--root", images, "--output-dir", "run"]
    command += ["--dataset-config-file", "configs/datasets/folder.yaml", *pairs(STUDY)]
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "installed")}
    printed = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True).stdout
    assert "Engine: builtin" in printed
    assert "* accuracy: " in printed


def test_the_library_imports_neither_dassl_nor_the_plugin():
    forbidden = re.compile(r"^\s*(from|import) (dassl|semalign\.(trainers|datasets|tools))\b", re.MULTILINE)
    assert [path for path in (REPOSITORY / "src").rglob("*.py") if forbidden.search(path.read_text("utf-8"))] == []
