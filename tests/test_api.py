"""SemAlign inside a user's program: their logging settings count, and their allocator stays as it is."""

import logging
import platform
import subprocess
import sys
from unittest import mock

import pytest
from support import STUDY, train_arguments

import semalign
from semalign.utils import allocator
from semalign.utils.log import capture_log, log_level, logger

SHORT = {"TRAINER.NAME": "ERM", "TRAIN.MAX_STEPS": 1}


@pytest.fixture
def users_logger(monkeypatch):
    """As in a program that has not configured logging."""
    users = logging.getLogger("semalign")
    monkeypatch.setattr(users, "handlers", [])
    monkeypatch.setattr(logging.root.manager, "disable", logging.NOTSET)
    yield users
    users.setLevel(logging.NOTSET)


def print_from(name, level):
    logging.getLogger(name).addHandler(logging.StreamHandler())
    logging.getLogger("semalign").setLevel(level)


BOTH = "news\nWarning: trouble\n"
SETUPS = {
    "nothing": (lambda _: None, BOTH),
    "a level": (lambda users: users.setLevel(logging.WARNING), "Warning: trouble\n"),
    "silence": (lambda users: users.setLevel(logging.ERROR), ""),
    "a null handler": (lambda users: users.addHandler(logging.NullHandler()), BOTH),
    "a handler": (lambda _: print_from("semalign", logging.INFO), "news\ntrouble\n"),
    "a root handler": (lambda _: print_from(None, logging.INFO), "news\ntrouble\n"),
    "basicConfig": (lambda _: logging.basicConfig(format="%(message)s"), "trouble\n"),
}


@pytest.mark.parametrize("disabled", [logging.NOTSET, logging.WARNING, logging.CRITICAL], ids=["", "Dassl", "disabled"])
@pytest.mark.parametrize("setup", SETUPS)
def test_a_message_is_printed_once_as_the_user_says_and_always_logged(users_logger, tmp_path, capsys, setup, disabled):
    configure, expected = SETUPS[setup]
    with mock.patch.object(logging.root, "handlers", []):  # pytest has its own there
        configure(users_logger)
        logging.disable(disabled)
        with capture_log() as log, log.appending_to(tmp_path / "log.txt"):
            logger.info("news")
            with log_level(logging.WARNING):
                logger.info("dropped")
                logger.warning("trouble")
    assert "".join(capsys.readouterr()) == ("" if disabled == logging.CRITICAL else expected)
    assert (tmp_path / "log.txt").read_text() == BOTH


@pytest.mark.slow
def test_a_users_file_handler_gets_all_that_a_run_logs(users_logger, images, tmp_path, capsys):
    handler = logging.FileHandler(tmp_path / "mine.txt")
    users_logger.addHandler(handler)
    users_logger.setLevel(logging.INFO)
    semalign.train(images, tmp_path / "run", settings=STUDY | SHORT)
    handler.close()
    log = (tmp_path / "run/log.txt").read_text()
    assert "epoch [1/" in log
    assert log.replace("Warning: ", "") in (tmp_path / "mine.txt").read_text()
    assert capsys.readouterr().out.count("epoch [1/") == 1
    assert (users_logger.handlers, users_logger.level, users_logger.propagate) == ([handler], logging.INFO, True)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc's allocator is tuned")
@pytest.mark.slow
def test_only_a_command_tunes_the_allocator(images, tmp_path, monkeypatch):
    monkeypatch.setattr(allocator, "_may_tune", False)
    with mock.patch.object(allocator, "ctypes") as ctypes:
        semalign.train(images, tmp_path / "call", settings=STUDY | SHORT)
    assert ctypes.mock_calls == []
    program = (
        "import logging, unittest.mock, semalign.utils.allocator, semalign.tools.__main__ as commands\n"
        "logging.basicConfig()\n"  # as some libraries do when they are imported
        "ctypes = semalign.utils.allocator.ctypes = unittest.mock.Mock()\n"
        "commands.main()\n"
        "print(ctypes.CDLL().mallopt.call_count)"
    )
    arguments = train_arguments(images, tmp_path / "command", SHORT)
    ended = subprocess.run([sys.executable, "-P", "-c", program, "train", *arguments], capture_output=True, text=True)
    assert ended.stdout.splitlines()[-1] == "2"
    assert (ended.stdout + ended.stderr).count("epoch [1/") == 1
