"""The one exception that users are meant to see, and the wording that refusals share."""

import difflib
from collections.abc import Collection, Iterable


def escape_for_terminal(text: str) -> str:
    """With control characters, and bytes that are not text, spelt out."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


class SemAlignError(Exception):
    """A refusal. Its message names the cause and the cure; commands print it without a traceback."""


def unknown_name(kind: str, name: str, choices: Collection[str]) -> SemAlignError:
    by_lower_case = {choice.lower(): choice for choice in choices}
    closest = difflib.get_close_matches(name.lower(), by_lower_case, n=1)
    message = f"Unknown {kind} '{name}'."
    if closest:
        message += f" Did you mean '{by_lower_case[closest[0]]}'?"
    if 0 < len(choices) <= 20:
        message += f" Choose from: {', '.join(choices)}."
    return SemAlignError(message)


def join_names(names: Iterable[object], most: int = 5) -> str:
    """The first few names, and how many were left out."""
    listed = list(names)
    rest = f" and {len(listed) - most:,} more" if len(listed) > most else ""
    return ", ".join(escape_for_terminal(str(name)) for name in listed[:most]) + rest


def count_of(number: int, singular: str, plural: str = "") -> str:
    """Return a number with its noun, as in "1 file" or "2,048 files". Give `plural` if it is not `singular` + "s"."""
    return f"{number:,} {singular if number == 1 else plural or singular + 's'}"


def first_line(error: BaseException) -> str:
    """What a library said went wrong, without its paragraphs of advice."""
    return (str(error).strip() or type(error).__name__).splitlines()[0][:200].rstrip(".")
