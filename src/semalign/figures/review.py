"""The output of `semalign suggest` and `semalign audit`: images for a person to review.

Each command writes a CSV table to fill in, which `semalign fit --labels` reads back, and beside it an HTML page of
thumbnails with the same row numbers.
"""

import itertools
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from semalign.data.dataset import NO_LABEL
from semalign.data.folder.label_table import CONTENT_ID_COLUMN, content_id
from semalign.data.images.decode import open_image
from semalign.errors import SemAlignError, count_of
from semalign.figures.html import Thumbnail, render, write_html
from semalign.fitting.active_learning import select_for_labeling
from semalign.fitting.label_errors import find_duplicate_rows, find_label_errors, find_outliers
from semalign.fitting.storage import StoredFit
from semalign.utils.files import write_text
from semalign.utils.fingerprints import fingerprint
from semalign.utils.log import logger
from semalign.utils.tables import format_csv

_MAX_CARDS = 500  # in one section of a page
# The values of the table's `problem` column.
_LABEL_ERROR = "wrong label"
_DUPLICATE = "copy"
_OUTLIER = "outlier"
_NEAR_CHANCE_WARNING = (
    "This fit's cross-validated accuracy is nearer to chance than to 100%, so most of the labels that the audit flags "
    "are probably correct."
)


class Row(NamedTuple):
    """One row of a review table. The field names are the CSV columns; those from `problem` on are only in an audit."""

    path: str
    label: str  # empty, for the person to fill in
    domain: str
    guess: str  # the predicted class
    probability: float  # of that prediction
    problem: str = ""
    given: str = ""  # the image's current label
    same_as: str = ""  # for a duplicate, the path of the original


_SUGGESTION_COLUMNS = Row._fields[: Row._fields.index("problem")]


class Card(NamedTuple):
    """A row of the table as the page shows it."""

    number: int
    row: Row
    thumbnail: Thumbnail
    original: Thumbnail | None  # for a duplicate


class Section(NamedTuple):
    """The cards under one heading of a page."""

    cards: list[Card]
    num_not_shown: int  # further rows, which are only in the table


def write_suggestions(fit: StoredFit, count: int, table: Path | None) -> None:
    """Choose images to label by active learning, and write their table and page.

    Args:
        fit: The stored fit.
        count: How many images to suggest at most.
        table: The CSV file to write. None means suggestions.csv in the run folder, or the next free name.

    Raises:
        SemAlignError: If no image is unlabeled, or writing to `table` would overwrite the user's own work.
    """
    distinct = fit.original_rows.unique()  # labeled images come first, so their duplicates are never suggested
    if fit.sources.is_labeled[distinct].all():
        raise SemAlignError("Every source image has a label already. Add unlabeled ones, and fit again.")
    chosen = distinct[select_for_labeling(fit.sources[distinct], fit.logits[distinct], count)]
    rows = [_table_row(fit, index) for index in chosen.tolist()]
    _write_review(
        fit,
        _choose_table_path(table, fit.run.path / "suggestions.csv"),
        rows,
        _SUGGESTION_COLUMNS,
        template="suggestions.html",
        summary=f"Suggested {count_of(len(rows), 'image')}",
        num_rows=len(rows),
        suggestions=_section(fit, rows),
    )


def write_audit(fit: StoredFit, table: Path | None) -> None:
    """Find likely label errors, duplicates and outliers among the source images, and write their table and page.

    Args:
        fit: The stored fit.
        table: The CSV file to write. None means audit.csv in the run folder, or the next free name.

    Raises:
        SemAlignError: If writing to `table` would overwrite the user's own work.
    """
    names = fit.dataset.class_names
    label_errors = [
        _table_row(fit, index)._replace(
            problem=_LABEL_ERROR, guess=names[prediction], probability=round(probability, 3)
        )
        for index, prediction, probability in find_label_errors(fit.sources)
    ]
    duplicates = [
        _table_row(fit, index)._replace(problem=_DUPLICATE, same_as=fit.items[original].path)
        for index, original in find_duplicate_rows(fit)
    ]
    outliers = [_table_row(fit, index)._replace(problem=_OUTLIER) for index in find_outliers(fit)]
    rows = label_errors + duplicates + outliers
    summary = (
        f"Found {count_of(len(label_errors), 'likely label error')}, {count_of(len(duplicates), 'duplicate')} "
        f"and {count_of(len(outliers), 'outlier')}"
    )
    is_near_chance = fit.run.result and fit.run.result.extras["features_failed"]
    if is_near_chance:
        logger.warning(_NEAR_CHANCE_WARNING)
    _write_review(
        fit,
        _choose_table_path(table, fit.run.path / "audit.csv"),
        rows,
        Row._fields,
        template="audit.html",
        summary=summary,
        warning=_NEAR_CHANCE_WARNING if is_near_chance else "",
        label_errors=_section(fit, rows, _LABEL_ERROR),
        duplicates=_section(fit, rows, _DUPLICATE),
        outliers=_section(fit, rows, _OUTLIER),
    )


def _table_row(fit: StoredFit, index: int) -> Row:
    names, item = fit.dataset.class_names, fit.items[index]
    probability, prediction = fit.logits[index].softmax(0).max(0)
    label = int(fit.sources.labels[index])
    given = "" if label == NO_LABEL else names[label]
    return Row(item.path, "", item.domain, names[prediction], round(float(probability), 3), given=given)


def _section(fit: StoredFit, rows: Sequence[Row], problem: str = "") -> Section:
    """Make the cards of the rows that have this problem, numbered by their place among all the rows."""

    def thumbnail(path: str) -> Thumbnail:
        with open_image(fit.dataset.image_dir / path, fit.classifier.preprocessing.value_range) as (image, _):
            return Thumbnail.from_image(image, path)

    numbered = [(number, row) for number, row in enumerate(rows, start=1) if row.problem == problem]
    cards = [
        Card(number, row, thumbnail(row.path), thumbnail(row.same_as) if row.same_as else None)
        for number, row in numbered[:_MAX_CARDS]
    ]
    return Section(cards, len(numbered) - len(cards))


def _write_review(
    fit: StoredFit,
    table: Path,
    rows: Sequence[Row],
    columns: Sequence[str],
    *,
    template: str,
    summary: str,
    **context: object,
) -> None:
    """Write the table, then its page from `template` and `context`, and log what to do next."""
    cells = [
        [number, *row[: len(columns)], content_id(row.path, fit.dataset.digests[row.path])]
        for number, row in enumerate(rows, start=1)
    ]
    table.parent.mkdir(parents=True, exist_ok=True)
    # The byte order mark tells Excel that the file is UTF-8.
    write_text(table, "\N{BYTE ORDER MARK}" + format_csv(["number", *columns, CONTENT_ID_COLUMN], cells) + "\n")

    page = table.with_suffix(".html")
    root = fit.run.settings["DATASET.ROOT"]
    command = shlex.join(["semalign", "fit", root, "--output-dir", str(fit.run.path), "--labels", str(table)])
    write_html(
        page,
        template,
        summary=summary,
        table_fingerprint=fingerprint(str(table)),
        table_name=table.name,
        class_names=fit.dataset.class_names,
        command=command,
        **context,
    )
    logger.info(f"{summary}. See {page}.")
    if rows:
        logger.info(
            f"Write the correct class in the `label` column of {table}, or leave it blank. Then run:\n{command}"
        )


def _choose_table_path(requested: Path | None, default: Path) -> Path:
    """Return where to write the table, so that it overwrites no edited table and no unrelated page."""
    if requested is None:
        numbered = (default.with_stem(f"{default.stem}-{number}") for number in itertools.count(2))
        return next(path for path in itertools.chain([default], numbered) if _is_safe_to_write(path))
    if requested.suffix.lower() != ".csv":
        raise SemAlignError(f"--output must be a .csv file, but it is {requested}.")
    if not _is_safe_to_write(requested.expanduser()):
        raise SemAlignError(
            f"Writing {requested} and its page {requested.with_suffix('.html').name} would overwrite a file that may "
            "hold your own work. Choose another --output."
        )
    return requested.expanduser()


def _is_safe_to_write(table: Path) -> bool:
    """Return True if neither the table nor its page exists, or if both are an earlier review that nobody has edited.

    A page holds a seal, a comment with its table's fingerprint, which stops matching once the table is edited.
    """
    page = table.with_suffix(".html")
    if table.exists() and page.exists():
        seal = render("table_seal.html", table_fingerprint=fingerprint(str(table)))
        return seal.encode() in page.read_bytes()
    return not table.exists() and not page.exists()
