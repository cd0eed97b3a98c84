"""Between nested settings and flat ones, whose keys are dotted."""

from functools import cache
from importlib import resources
from pathlib import Path

from semalign.config.config import Settings, flatten
from semalign.errors import SemAlignError
from semalign.utils.files import read_yaml


def _shipped(name: str) -> Path:
    return Path(str(resources.files("semalign.configs"))) / name.removeprefix("configs/")


def find_config(name: str | Path) -> Path:
    """The file itself, or the shipped one of that name, so that `configs/...` works outside a checkout."""
    path = Path(name).expanduser()
    for candidate in (path, _shipped(path.as_posix())):
        if candidate.is_file():
            return candidate
    raise SemAlignError(f"There is no config file {name}, here or among those shipped. Check the path.")


def read_settings(name: str | Path) -> Settings:
    """The settings that a config file chooses: all that it holds, less the defaults that a shipped file restates."""
    settings = _read_flat(find_config(name))
    restated = _restated_in(settings)
    return {key: value for key, value in settings.items() if key not in restated}


def read_dataset_settings(name: str | Path) -> Settings:
    """As `read_settings`, for a command that has its own network: a fit, or the scoring of a stored model.

    A shipped dataset's file also names the paper's network and views. Whoever takes that file chooses only its data.
    """
    settings = read_settings(name)
    if _read_flat(find_config(name)) in _shipped_files("datasets/*.yaml"):
        return {key: value for key, value in settings.items() if key.startswith("DATASET.")}
    return settings


def restated_defaults(name: str | Path) -> set[str]:
    """The keys of this file that only spell out our defaults, for a Dassl program, which starts from its own."""
    return _restated_in(_read_flat(find_config(name)))


def _restated_in(settings: Settings) -> set[str]:
    """Only folder.yaml and paper.yaml restate defaults. In an edited copy of either, every value is a choice."""
    is_preset = settings in _shipped_files("datasets/folder.yaml") + _shipped_files("trainers/paper.yaml")
    return settings.keys() - {"DATASET.NAME"} if is_preset else set()


@cache
def _shipped_files(pattern: str) -> list[Settings]:
    return [_read_flat(file) for file in _shipped("").glob(pattern)]


def _read_flat(file: Path) -> Settings:
    return flatten(read_yaml(file, only_text=True))


def parse_key_value_pairs(words: list[str]) -> Settings:
    """The `KEY VALUE` pairs that end a command line."""
    words = _with_lists_joined(words)
    if stray := [key for key in words[::2] if key.startswith("-")]:
        raise SemAlignError(f"Unknown flag {stray[0]}. See --help; flags go before the KEY VALUE pairs.")
    if len(words) % 2:
        raise SemAlignError(f"Settings come in KEY VALUE pairs, but '{words[-1]}' has no partner.")
    return dict(zip(words[::2], words[1::2], strict=True))


def _with_lists_joined(words: list[str]) -> list[str]:
    """The shell cuts an unquoted `[a, b]` in two."""
    joined: list[str] = []
    for word in words:
        if joined and joined[-1].startswith(("[", "(")) and joined[-1].endswith(","):
            joined[-1] += f" {word}"
        else:
            joined.append(word)
    return joined
