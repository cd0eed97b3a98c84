"""Rendering of self-contained HTML pages from the Jinja2 templates in templates/.

Class names, paths and labels come from users, so every value is escaped, and its control characters are spelt out.
"""

import base64
import io
from pathlib import Path
from typing import NamedTuple

import jinja2
from markupsafe import Markup
from PIL import Image

from semalign.errors import count_of, escape_for_terminal
from semalign.utils.files import write_text

_THUMBNAIL_SIZE = 160  # pixels, on the longer side


def write_html(path: Path, template: str, **context: object) -> None:
    """Render a template, such as "run.html", with the given variables, and write the page atomically."""
    write_text(path, render(template, **context) + "\n")


def render(template: str, **context: object) -> str:
    """Return the text of a template, rendered with the given variables, without a final newline."""
    return _ENVIRONMENT.get_template(template).render(context)


class Thumbnail(NamedTuple):
    """A small version of an image file, for the `card` macro of the templates."""

    path: str  # shown under the image
    png: bytes

    @classmethod
    def from_image(cls, image: Image.Image, path: str) -> "Thumbnail":
        """Make the thumbnail of an image, which is left unchanged."""
        small = image.copy()
        small.thumbnail((_THUMBNAIL_SIZE, _THUMBNAIL_SIZE))
        buffer = io.BytesIO()
        small.save(buffer, "PNG")
        return cls(path, buffer.getvalue())


def _spell_out_control_characters(value: object) -> object:
    """Run on the value of each `{{ ... }}`, before autoescaping. `Markup` is a macro's output, and is safe already."""
    return value if isinstance(value, Markup) else escape_for_terminal(str(value))


_ENVIRONMENT = jinja2.Environment(
    loader=jinja2.PackageLoader("semalign.figures"),
    autoescape=True,
    finalize=_spell_out_control_characters,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_ENVIRONMENT.globals["count_of"] = count_of
_ENVIRONMENT.filters["base64"] = lambda content: base64.b64encode(content).decode()
_ENVIRONMENT.filters["percent"] = lambda fraction: f"{fraction:.0%}"
