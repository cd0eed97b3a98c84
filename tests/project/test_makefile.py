"""The Makefile's environment, with shell scripts that stand in for Python."""

import shlex
import shutil
import subprocess
import sys

import pytest
from support import REPOSITORY

pytestmark = pytest.mark.skipif(not shutil.which("make"), reason="make is not installed")


def python_of(minor, path):
    """It runs `-c` as that version would, and its `-m venv` makes an environment whose programs do nothing."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"""#!/bin/sh
case $1 in
  --version) echo Python 3.{minor}.0;;
  -c) exec {shlex.quote(sys.executable)} -c "import sys; sys.version_info = (3, {minor}, 0); $2";;
  -m) mkdir -p $3/bin; for name in python pip semalign; do cp "$0" $3/bin/$name; done;;
esac
""")
    path.chmod(0o755)
    return path


@pytest.mark.parametrize(
    ("in_venv", "on_path", "kept"), [(None, 10, None), (10, 10, None), (10, 12, 12), (None, 11, 11), (11, 10, 11)]
)
def test_an_old_python_is_named_and_leaves_no_environment(tmp_path, in_venv, on_path, kept):
    for name in ("Makefile", "setup.py", "requirements.txt"):
        shutil.copy(REPOSITORY / name, tmp_path)
    if in_venv:
        subprocess.run([python_of(in_venv, tmp_path / "earlier"), "-m", "venv", ".venv"], cwd=tmp_path, check=True)
    command = ["make", "demo", f"PYTHON={python_of(on_path, tmp_path / 'python')}"]
    ended = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    if kept:
        assert ended.returncode == 0
        assert f"Python 3.{kept}.0" in (tmp_path / ".venv/bin/python").read_text()
    else:
        assert ended.returncode != 0
        assert all(words in ended.stderr for words in ("3.11 or newer", "is Python 3.10.0", "make demo PYTHON="))
        assert not (tmp_path / ".venv").exists()
