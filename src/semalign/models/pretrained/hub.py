"""Get the files of a Hugging Face model, from a local folder or from the hub. Every hub download goes through here.

A file is present, absent or unknown. It is absent only if the hub has answered 404 for it, in this run or an earlier
one. If that cannot be found out, an error is raised, because using a default instead would silently change the run.
The hub is never asked about a file that the cache knows.

`key` is always the config key that names the model. Error messages offer it as the way to use a local copy.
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
    """Return whether a model name is the path of an existing file or folder."""
    return os.path.exists(Path(model).expanduser())  # noqa: PTH110 (Path.exists raises on an overlong name)


def model_file(model: str, name: str, key: str = _WEIGHTS_KEY) -> Path | None:
    """Return the local path of one of a model's files, downloading it if necessary.

    Args:
        model: A Hugging Face id or a local folder.
        name: The name of the file, such as "config.json".
        key: The config key that an error message tells the user to set.

    Returns:
        The path, or None if the model has no such file.

    Raises:
        SemAlignError: The file is not cached, and the hub cannot serve it or say that it is absent.
    """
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
    """Return the path of the first of several alternative files that the model has, or None.

    If one of them is cached, that one is returned, and the hub is not asked about the others.
    """
    return cached_file(model, names) or next(filter(None, (model_file(model, name, key) for name in names)), None)


def cached_file(model: str, names: Sequence[str] = WEIGHT_FILES) -> Path | None:
    """Return the first of these files that is in the hub's cache, or None. For a local model it is always None."""
    if is_local(model):
        return None
    with suppress(HFValidationError):  # the name is no hub id
        for name in names:
            if isinstance(cached := try_to_load_from_cache(model, name), str):
                return Path(cached)
    return None


def read_model_json(model: str, name: str, key: str = _WEIGHTS_KEY) -> dict[str, Any]:
    """Return the content of one of a model's JSON files, or an empty dict if the model has no such file."""
    path = model_file(model, name, key)
    return read_json(path, limits.RESULT_BYTES) if path else {}


def _download(model: str, name: str) -> Path | None:
    """Download a file, or return None if the hub answers that the model has no such file."""
    try:
        # `hf_hub_download` retries a failing hub for minutes, so first ask for the file's size, without retries.
        url = hf_hub_url(model, name)
        seconds = constants.HF_HUB_ETAG_TIMEOUT
        size = _with_deadline("HF_HUB_ETAG_TIMEOUT", lambda: get_hf_file_metadata(url, timeout=seconds + 1)).size
        if size and size <= _SMALL_FILE_BYTES:
            return Path(_with_deadline("HF_HUB_DOWNLOAD_TIMEOUT", lambda: hf_hub_download(model, name)))
        return Path(hf_hub_download(model, name))  # a slow link may need any time, and a broken transfer is resumed
    except Exception as error:
        response: Any = getattr(error, "response", None)
        is_404 = response is not None and response.status_code == 404
        # The hub says what it did not find, which may be the whole model. A mirror may send a bare 404.
        if not is_404 or response.headers.get("X-Error-Code", "EntryNotFound") != "EntryNotFound":
            raise
        _remember_absent(model, name, response.headers.get("X-Repo-Commit", ""))
        return None


def _with_deadline(timeout_name: str, request: Callable[[], T]) -> T:
    """Run a request, and give up after the seconds in the `huggingface_hub` constant named `timeout_name`.

    That needs a thread: a socket's timeout does not cover DNS or retries, and starts again for each address of a host.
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
    """Write the "absent" marker that `try_to_load_from_cache` reads, for the cached revision of the model."""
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
    """Return why a download failed and what to do about it, as two clauses for the error message."""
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
            "Check the network; to work offline, run once on a connected machine and copy or share its HF_HOME",
        )
    message = escape_for_terminal(response.headers.get("X-Error-Message", ""))[:200].rstrip(".")
    reason = f"the hub answered {response.status_code}" + (f" ({message})" if message else "")
    if isinstance(error, GatedRepoError):
        return reason, f"The model is gated. Accept its terms on its page and {_LOG_IN}"
    if isinstance(error, RepositoryNotFoundError) or response.status_code in (401, 403, 404):
        return f"there is no such local folder, and {reason}", f"Check the name; for a private model, {_LOG_IN}"
    if response.status_code == 429:
        return reason, f"You have hit its rate limit. Wait a few minutes, {_LOG_IN}"
    return reason, "Try again later"
