"""The files of a Hugging Face model, which is a local folder or an id on the hub. Every download goes through here.

A file is present, absent or unknown. It is absent only if the hub has answered 404 for it, now or earlier. If we cannot
find out, we refuse: a default in its place would change the run in silence. What the cache knows is never asked again.

A `key` is the setting that names the model. A refusal offers it as the way to use a local copy.
"""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from threading import Thread
from typing import Any, TypeVar

from huggingface_hub import constants, get_hf_file_metadata, hf_hub_download, hf_hub_url, try_to_load_from_cache
from huggingface_hub.errors import GatedRepoError, HFValidationError, OfflineModeIsEnabled, RepositoryNotFoundError
from huggingface_hub.file_download import repo_folder_name

from semalign.errors import SemAlignError, escape_for_terminal, first_line
from semalign.utils import limits
from semalign.utils.files import read_json

WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
_WEIGHTS_KEY = "MODEL.BACKBONE.WEIGHTS"
_LOG_IN = "log in with `hf auth login` or a token in HF_TOKEN"
_SMALL_FILE_BYTES = 256 * 1024

T = TypeVar("T")


def is_local(model: str) -> bool:
    return os.path.exists(Path(model).expanduser())  # noqa: PTH110 (Path.exists raises on an overlong name)


def model_file(model: str, name: str, key: str = _WEIGHTS_KEY) -> Path | None:
    """The file's path on this machine, or None if the model has no such file."""
    if is_local(model):
        path = Path(model).expanduser() / name
        return path if path.is_file() else None
    try:
        cached = try_to_load_from_cache(model, name)  # a path, a marker for "absent", or None for "unknown"
        if cached is None:
            return _download(model, name)
    except Exception as error:  # the network's errors differ between the hub's versions
        reason, cure = _reason_and_cure(error)
        raise SemAlignError(
            f"Cannot get {name} of {model}: {reason}.\n{cure}, or set {key} to a local copy."
        ) from error
    return Path(cached) if isinstance(cached, str) else None


def first_file(model: str, names: Sequence[str] = WEIGHT_FILES, key: str = _WEIGHTS_KEY) -> Path | None:
    """One of several files that hold the same content. If one is cached, the hub is not asked for the others."""
    return cached_file(model, names) or next(filter(None, (model_file(model, name, key) for name in names)), None)


def cached_file(model: str, names: Sequence[str] = WEIGHT_FILES) -> Path | None:
    """The first of these files that has been downloaded."""
    if is_local(model):
        return None
    with suppress(HFValidationError):  # the name is no hub id
        for name in names:
            if isinstance(cached := try_to_load_from_cache(model, name), str):
                return Path(cached)
    return None


def read_model_json(model: str, name: str, key: str = _WEIGHTS_KEY) -> dict[str, Any]:
    """The content of one of the model's JSON files. It is empty if the model has no such file."""
    path = model_file(model, name, key)
    return read_json(path, limits.RESULT_BYTES) if path else {}


def _download(model: str, name: str) -> Path | None:
    try:
        # `hf_hub_download` retries a failing hub for minutes, so we first ask for the file's size, once.
        url, seconds = hf_hub_url(model, name), constants.HF_HUB_ETAG_TIMEOUT
        size = _within("HF_HUB_ETAG_TIMEOUT", lambda: get_hf_file_metadata(url, timeout=seconds + 1)).size
        if size and size <= _SMALL_FILE_BYTES:
            return Path(_within("HF_HUB_DOWNLOAD_TIMEOUT", lambda: hf_hub_download(model, name)))
        return Path(hf_hub_download(model, name))  # a slow link may need any time, and a broken transfer is resumed
    except Exception as error:
        response: Any = getattr(error, "response", None)
        is_404 = response is not None and response.status_code == 404
        # The hub says what it did not find, which may be the whole model. A mirror may send a bare 404.
        if not is_404 or response.headers.get("X-Error-Code", "EntryNotFound") != "EntryNotFound":
            raise
        _remember_absent(model, name, response.headers.get("X-Repo-Commit", ""))
        return None


def _within(timeout_name: str, request: Callable[[], T]) -> T:
    """Give up on a request after the seconds that this variable of the hub's allows.

    That takes a thread: a socket's timeout does not cover DNS or retries, and starts again for each address of a host.
    """
    seconds = getattr(constants, timeout_name)
    answer: Future[T] = Future()

    def ask() -> None:
        try:
            answer.set_result(request())
        except Exception as error:
            answer.set_exception(error)

    Thread(target=ask, daemon=True).start()
    try:
        return answer.result(seconds)
    except TimeoutError:
        raise TimeoutError(f"no answer within {timeout_name}, {seconds} s") from None


def _remember_absent(model: str, name: str, commit: str) -> None:
    """Leave the marker that `try_to_load_from_cache` reads, beside the revision of the model that is cached."""
    folder = Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=model, repo_type="model"))
    revision = folder / "refs/main"
    with suppress(OSError):  # the cache is read-only, or no revision is known yet: the hub is asked again next time
        if commit.isalnum() and not revision.exists():
            revision.parent.mkdir(parents=True, exist_ok=True)
            revision.write_text(commit)
        marker = folder / ".no_exist" / revision.read_text() / name
        marker.parent.mkdir(parents=True, exist_ok=True)
        marker.touch()


def _reason_and_cure(error: Exception) -> tuple[str, str]:
    if isinstance(error, HFValidationError):
        return "that is neither a local file or folder nor a Hugging Face id", "Check the name"
    if isinstance(error, OfflineModeIsEnabled):
        return "it is not cached, and offline mode is on", "Run once with a network and without HF_HUB_OFFLINE"
    response = getattr(error, "response", None)
    if response is None:
        if isinstance(error, OSError) and error.filename:
            return first_line(error), f"Make sure that {constants.HF_HUB_CACHE} can be written"
        return (
            f"it is not cached, and the connection to the hub failed ({first_line(error)})",
            "Check the network; to work offline, run once where there is one and copy or share HF_HOME",
        )
    message = escape_for_terminal(response.headers.get("X-Error-Message", ""))[:200].rstrip(".")
    reason = f"the hub answered {response.status_code}" + (f" ({message})" if message else "")
    if isinstance(error, GatedRepoError):
        return reason, f"The model is gated. Accept its terms on its page and {_LOG_IN}"
    if isinstance(error, RepositoryNotFoundError) or response.status_code in (401, 403, 404):
        return f"there is no such local folder, and {reason}", f"Check the name; for a private model, {_LOG_IN}"
    if response.status_code == 429:
        return reason, f"That is its rate limit. Wait a few minutes, {_LOG_IN}"
    return reason, "Try again later"
