"""The exception for errors that the user can fix, and helpers for wording messages."""

import difflib
from collections.abc import Collection, Iterable

_MAX_LISTED_CHOICES = 20


class SemAlignError(Exception):
    """An error that the user can fix, such as a bad setting or an unreadable file.

    Its message names the cause and the cure. The commands print it without a traceback.
    """


def unknown_name(kind: str, name: str, choices: Collection[str]) -> SemAlignError:
    """Return the error for a name that is not among `choices`. It suggests the closest, and lists them if they are few.

    Args:
        kind: What the name should have been, such as "trainer" or "config key".
        name: The name that the user gave.
        choices: The valid names.
    """
    by_lower_case = {choice.lower(): choice for choice in choices}
    closest = difflib.get_close_matches(name.lower(), by_lower_case, n=1)
    message = f"Unknown {kind} '{name}'."
    if closest:
        message += f" Did you mean '{by_lower_case[closest[0]]}'?"
    if 0 < len(choices) <= _MAX_LISTED_CHOICES:
        message += f" Choose from: {', '.join(choices)}."
    return SemAlignError(message)


def join_names(names: Iterable[object], max_names: int = 5) -> str:
    """Join the first `max_names` names with commas and count the rest, as in "a, b, c and 12 more"."""
    listed = list(names)
    rest = f" and {len(listed) - max_names:,} more" if len(listed) > max_names else ""
    return ", ".join(escape_for_terminal(str(name)) for name in listed[:max_names]) + rest


def count_of(number: int, singular: str, plural: str = "") -> str:
    """Return a number with its noun, as in "1 file" or "2,048 files". Give `plural` if it is not `singular` + "s"."""
    return f"{number:,} {singular if number == 1 else plural or singular + 's'}"


def first_line(error: BaseException) -> str:
    """Return the first line of an exception's message, without a final full stop, to quote in another message."""
    return (str(error).strip() or type(error).__name__).splitlines()[0][:200].rstrip(".")


def escape_for_terminal(text: str) -> str:
    """Replace control characters and undecodable bytes with escape sequences, so that the text is safe to print."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
