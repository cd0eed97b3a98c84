"""The pieces of a page that needs no other file. Users' text stays text in each."""

import base64
import io
from collections.abc import Iterable
from html import escape
from importlib import resources
from pathlib import Path
from string import Template

from PIL import Image

from semalign.errors import escape_for_terminal
from semalign.utils.files import write_text

_THUMBNAIL = 160


def text(words: str) -> str:
    return escape(escape_for_terminal(words))


def table(cells: dict[str, str]) -> str:
    rows = "".join(f"<tr><th>{text(name)}</th><td>{text(value)}</td></tr>" for name, value in cells.items())
    return f"<table>{rows}</table>"


def picture(content: bytes, description: str) -> str:
    return f'<img alt="{text(description)}" src="data:image/png;base64,{base64.b64encode(content).decode()}">'


def card(image: Image.Image, path: str, caption: str) -> str:
    """`caption` is markup."""
    image, buffer = image.copy(), io.BytesIO()
    image.thumbnail((_THUMBNAIL, _THUMBNAIL))
    image.save(buffer, "PNG")
    thumbnail = picture(buffer.getvalue(), path)
    return f"<figure>{thumbnail}<figcaption>{caption}<small>{text(path)}</small></figcaption></figure>"


def cards(figures: Iterable[str]) -> str:
    return f"<div class=cards>{''.join(figures) or 'None.'}</div>"


def write_html(path: Path, title: str, headline: str, sections: Iterable[str]) -> None:
    template = Template((resources.files(__package__) / "page.html").read_text(encoding="utf-8"))
    write_text(path, template.substitute(title=text(title), headline=text(headline), sections="\n".join(sections)))
