"""`semalign --help`, `--version`, and the help of each command."""

import re
import subprocess
import sys
from importlib.metadata import version

import pytest
from support import REPOSITORY, spawn

pytestmark = pytest.mark.slow

TOOLS = sorted(path.stem for path in REPOSITORY.glob("tools/[a-z]*.py"))


def test_the_overview_says_what_each_command_does():
    summaries = dict(re.findall(r"^  (\w+) +(.*)", spawn("--help").stdout, re.MULTILINE))
    assert sorted(summaries) == TOOLS
    assert [text for text in summaries.values() if not re.fullmatch(r"[A-Z].{20,79}\.", text)] == []


def test_the_version_is_the_installed_one():
    assert spawn("--version").stdout == f"semalign {version('semalign')}\n"


@pytest.mark.parametrize("tool", TOOLS)
def test_help_does_not_wait_for_torch(tool):
    command = [sys.executable, "-P", "-X", "importtime", "-m", "semalign.tools", tool, "--help"]
    helped = subprocess.run(command, capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in helped.stderr.splitlines()}
    assert helped.stdout.startswith(f"usage: semalign {tool}")
    assert "semalign.cli" in imported
    assert "torch" not in imported
