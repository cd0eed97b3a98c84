"""Reading flat settings from YAML config files, and from the `KEY VALUE` pairs of a command line.

The values stay as the text that was typed. `Option.parse` converts them when the settings are merged.
"""

from functools import cache
from importlib import resources
from pathlib import Path

from semalign.config.config import Settings, flatten
from semalign.errors import SemAlignError
from semalign.utils.files import read_yaml


def read_settings(name: str | Path) -> Settings:
    """Return the settings that a config file chooses: all that it holds, except its `restated_defaults`.

    Args:
        name: A path, or the name of a shipped file, such as "configs/datasets/folder.yaml".

    Raises:
        SemAlignError: If there is no such file, or it is not valid YAML.
    """
    settings = _read_flat(find_config(name))
    restated = _restated_keys(settings)
    return {key: value for key, value in settings.items() if key not in restated}


def read_dataset_settings(name: str | Path) -> Settings:
    """Read a dataset's config file for a command that brings its own network, such as `fit` or `evaluate`.

    A shipped dataset file also names the paper's network and augmentations, so only its DATASET keys are returned. Any
    other file is read as by `read_settings`.
    """
    settings = read_settings(name)
    if _read_flat(find_config(name)) in _shipped_settings("datasets/*.yaml"):
        return {key: value for key, value in settings.items() if key.startswith("DATASET.")}
    return settings


def restated_defaults(name: str | Path) -> set[str]:
    """Return the keys of a config file that only repeat this package's defaults, and so are not the user's choices.

    The shipped folder.yaml and paper.yaml repeat them for Dassl programs, which start from other defaults. In any other
    file, including an edited copy of those two, every value is a choice.
    """
    return _restated_keys(_read_flat(find_config(name)))


def find_config(name: str | Path) -> Path:
    """Return the config file at this path, or else the shipped one of this name, so `configs/...` works anywhere."""
    path = Path(name).expanduser()
    for candidate in (path, _shipped_path(path.as_posix())):
        if candidate.is_file():
            return candidate
    raise SemAlignError(f"There is no config file {name}, and none of that name ships with SemAlign. Check the path.")


def parse_key_value_pairs(words: list[str]) -> Settings:
    """Return the settings in the `KEY VALUE` pairs that end a command line."""
    words = _rejoin_lists(words)
    if flags := [key for key in words[::2] if key.startswith("-")]:
        raise SemAlignError(f"{flags[0]} is an unknown flag, or comes after the KEY VALUE pairs. See --help.")
    if len(words) % 2:
        raise SemAlignError(f"Settings come in KEY VALUE pairs, but '{words[-1]}' lacks a key or a value.")
    return dict(zip(words[::2], words[1::2], strict=True))


def _rejoin_lists(words: list[str]) -> list[str]:
    """Put an unquoted list such as `[a, b]` together again, after the shell has split it at the spaces."""
    joined: list[str] = []
    for word in words:
        if joined and joined[-1].startswith(("[", "(")) and joined[-1].endswith(","):
            joined[-1] += f" {word}"
        else:
            joined.append(word)
    return joined


def _restated_keys(settings: Settings) -> set[str]:
    is_preset = settings in _shipped_settings("datasets/folder.yaml") + _shipped_settings("trainers/paper.yaml")
    return settings.keys() - {"DATASET.NAME"} if is_preset else set()


def _shipped_path(name: str) -> Path:
    return Path(str(resources.files("semalign.configs"))) / name.removeprefix("configs/")


@cache
def _shipped_settings(pattern: str) -> list[Settings]:
    """Return the settings of each shipped config file that matches a glob pattern."""
    return [_read_flat(file) for file in _shipped_path("").glob(pattern)]


def _read_flat(file: Path) -> Settings:
    return flatten(read_yaml(file, only_text=True))
