"""The order of the folders, which docs/architecture.md shows and pyproject.toml states."""

import subprocess
import sys

import pytest
from support import REPOSITORY

TOOLS = sorted(path.stem for path in REPOSITORY.glob("tools/[a-z]*.py"))


def python(*arguments):
    return subprocess.run([sys.executable, "-P", *arguments], cwd=REPOSITORY, capture_output=True, text=True)


def test_the_import_contracts_hold():
    linted = python("-c", "from importlinter.cli import lint_imports_command; lint_imports_command()", "--no-cache")
    assert linted.returncode == 0, linted.stdout + linted.stderr
    assert " 0 broken" in linted.stdout


@pytest.mark.parametrize("tool", TOOLS)
def test_help_does_not_wait_for_torch(tool):
    helped = python("-X", "importtime", "-m", "semalign.tools", tool, "--help")
    imported = {line.rpartition("|")[2].strip() for line in helped.stderr.splitlines()}
    assert helped.stdout.startswith(f"usage: semalign {tool}")
    assert "semalign.cli" in imported
    assert "torch" not in imported
