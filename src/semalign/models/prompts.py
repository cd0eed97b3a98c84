"""Turn class names into the prompts that a text encoder embeds."""

import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from semalign.data.folder.label_names import clean_name
from semalign.errors import SemAlignError, join_names, unknown_name
from semalign.utils.files import read_yaml
from semalign.utils.log import logger
from semalign.utils.tables import format_table

_DIGITS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")


def as_words(class_name: str) -> str:
    """Return a class name as plain words: "Alarm_Clock" gives "alarm clock", and "7" gives "digit seven"."""
    if re.fullmatch("[0-9]", class_name):
        return f"digit {_DIGITS[int(class_name)]}"
    return " ".join(class_name.replace("_", " ").lower().split())


def class_prompts(
    class_names: Sequence[str],
    templates: Sequence[str],
    descriptions_file: str,
    advice: str = "",
    read: Callable[[str], str] = as_words,
) -> dict[str, list[str]]:
    """Build the prompts of each class, and warn about names that look like ids or that give the same prompts.

    Args:
        class_names: The names of the classes.
        templates: Sentences with `{}` in place of the class name.
        descriptions_file: A YAML file that maps class names to a sentence or a list of sentences, or "" for none.
        advice: A sentence to end each warning with.
        read: The function that turns a class name into the words for a template.

    Returns:
        The prompts by class name: the class's descriptions if it has any, or else its name in every template.

    Raises:
        SemAlignError: A template lacks `{}`, or the file of descriptions is invalid.
    """
    if not templates or any("{}" not in template for template in templates):
        raise SemAlignError(f"Each of the TEMPLATES needs {{}} for the class name; found {list(templates)}.")
    described = _read_descriptions(Path(descriptions_file).expanduser(), class_names) if descriptions_file else {}
    prompts = {
        name: described.get(name) or [template.replace("{}", read(name)) for template in templates]
        for name in class_names
    }
    if ids := [name for name in class_names if name not in described and _looks_like_an_id(as_words(name))]:
        logger.warning(f"These class names will mean little to a text encoder: {join_names(ids)}. {advice}")
    first_with: dict[tuple[str, ...], str] = {}
    for name, texts in prompts.items():
        if (earlier := first_with.setdefault(tuple(texts), name)) != name:
            logger.warning(f"The classes {earlier} and {name} give the same prompts. {advice}")
    return prompts


def format_prompts(prompts: Mapping[str, Sequence[str]], encoder: str) -> str:
    """Return a table of each class's prompts, as `semalign check` prints it."""
    rows = [("" if number else name, text) for name, texts in prompts.items() for number, text in enumerate(texts)]
    return format_table(["Class", f"Prompts for {encoder}"], rows)


def _looks_like_an_id(words: str) -> bool:
    return bool(re.search(r"\d\d|\d$", words)) or (len(words) == 1 and words.isascii())


def _read_descriptions(path: Path, class_names: Sequence[str]) -> dict[str, list[str]]:
    described = {}
    for name, value in read_yaml(path, only_text=True).items():
        if clean_name(name) not in class_names:
            raise SemAlignError(f"{path}: {unknown_name('class', name, class_names)}")
        if value is None:  # the class is listed without a description
            continue
        texts = value if isinstance(value, list) else [value]
        if not texts or not all(isinstance(text, str) and text.strip() for text in texts):
            raise SemAlignError(
                f"{path}: the class {name} needs a sentence or a list of sentences. Quote any that has a colon."
            )
        described[clean_name(name)] = [clean_name(text) for text in texts]
    return described
