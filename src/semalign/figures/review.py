"""Images for a person to look at: a table to fill in, which `fit --labels` reads, and a page of thumbnails."""

import itertools
import shlex
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from semalign.data.dataset import NO_LABEL
from semalign.data.folder.label_table import CONTENT_ID_COLUMN, content_id
from semalign.data.images.decode import open_image
from semalign.errors import SemAlignError
from semalign.figures import html
from semalign.fitting.active_learning import select_for_labeling
from semalign.fitting.label_errors import find_duplicate_rows, find_label_errors, find_outliers
from semalign.fitting.storage import StoredFit
from semalign.utils.files import write_text
from semalign.utils.fingerprints import fingerprint
from semalign.utils.log import logger
from semalign.utils.tables import format_csv

_MOST_SHOWN = 500  # in a section of a page
_WRONG, _COPY, _OUTLIER = "wrong label", "copy", "outlier"
_ON_FAILED_FEATURES = "The features of this fit have failed, so most of the labels that it doubts will be right."
_SECTIONS = {
    _WRONG: ("Labels that are probably wrong", "The other labels speak against these. The least likely come first."),
    _COPY: ("Copies", "Each beside the picture that it repeats. Delete one of the two, unless both are to count."),
    _OUTLIER: ("Outliers", "These look like none of the classes. The strangest come first."),
}


class Row(NamedTuple):
    path: str
    label: str  # for the person to fill in
    domain: str
    guess: str
    probability: float
    problem: str = ""
    given: str = ""  # its label now
    same_as: str = ""


def write_suggestions(fit: StoredFit, count: int, table: Path | None) -> None:
    distinct = fit.originals.unique()  # the labeled images come first, so no copy of one is suggested
    if fit.sources.is_labeled[distinct].all():
        raise SemAlignError("Every source image has a label already. Add unlabeled ones, and fit again.")
    chosen = distinct[select_for_labeling(fit.sources[distinct], fit.logits[distinct], count)]
    rows = [_row(fit, row) for row in chosen.tolist()]
    explanation = "<p>Typical images among those that the model is least sure of, each with its guess.</p>"
    sections = [explanation, _cards(fit, list(enumerate(rows, start=1)))]
    table = _place_for(table, fit.run.path / "suggestions.csv")
    _write(fit, table, rows, Row._fields[:5], "Images to label", f"{len(rows):,} images", sections)


def write_audit(fit: StoredFit, table: Path | None) -> None:
    names = fit.dataset.class_names
    rows = [
        _row(fit, row)._replace(problem=_WRONG, guess=names[guess], probability=round(probability, 3))
        for row, guess, probability in find_label_errors(fit.sources)
    ]
    rows += [
        _row(fit, row)._replace(problem=_COPY, same_as=fit.items[twin].path) for row, twin in find_duplicate_rows(fit)
    ]
    rows += [_row(fit, row)._replace(problem=_OUTLIER) for row in find_outliers(fit)]
    sections = []
    if fit.run.result and fit.run.result.extras["features_failed"]:
        logger.warning(_ON_FAILED_FEATURES)
        sections.append(f"<p><b>{_ON_FAILED_FEATURES}</b></p>")
    for problem, (title, explanation) in _SECTIONS.items():
        numbered = [(number, row) for number, row in enumerate(rows, start=1) if row.problem == problem]
        sections.append(f"<h2>{title}</h2><p>{explanation}</p>{_cards(fit, numbered)}")
    found = Counter(row.problem for row in rows)
    headline = f"Doubtful labels: {found[_WRONG]:,}. Copies: {found[_COPY]:,}. Outliers: {found[_OUTLIER]:,}"
    _write(fit, _place_for(table, fit.run.path / "audit.csv"), rows, Row._fields, "Audit", headline, sections)


def _row(fit: StoredFit, row: int) -> Row:
    names, item, label = fit.dataset.class_names, fit.items[row], int(fit.sources.labels[row])
    probability, guess = fit.logits[row].softmax(0).max(0)
    given = "" if label == NO_LABEL else names[label]
    return Row(item.path, "", item.domain, names[guess], round(float(probability), 3), given=given)


def _place_for(chosen: Path | None, usual: Path) -> Path:
    """Never over a table that someone has edited, nor over another page."""
    if chosen is None:
        numbered = (usual.with_stem(f"{usual.stem}-{number}") for number in itertools.count(2))
        return next(path for path in itertools.chain([usual], numbered) if _is_free(path))
    if chosen.suffix.lower() != ".csv" or not _is_free(chosen.expanduser()):
        raise SemAlignError(
            "--output must be a .csv file that holds nothing of yours, with no other page of its name beside it, "
            f"unlike {chosen}."
        )
    return chosen.expanduser()


def _is_free(table: Path) -> bool:
    page = table.with_suffix(".html")
    if not (table.exists() and page.exists()):
        return not (table.exists() or page.exists())
    return _seal(table).encode() in page.read_bytes()


def _seal(table: Path) -> str:
    """The page carries this mark of its table, which any edit of the table breaks."""
    return f"<!-- table {fingerprint(str(table))} -->"


def _write(
    fit: StoredFit,
    table: Path,
    rows: Sequence[Row],
    columns: Sequence[str],
    title: str,
    headline: str,
    sections: list[str],
) -> None:
    page, root, names = table.with_suffix(".html"), fit.run.settings["DATASET.ROOT"], fit.dataset.class_names
    command = shlex.join(["semalign", "fit", root, "--output-dir", str(fit.run.path), "--labels", str(table)])
    how = html.table(
        {"Classes": ", ".join(names), "To answer": f"write the class under “label” in {table.name}", "Then": command}
    )
    table.parent.mkdir(parents=True, exist_ok=True)
    marks = (content_id(row.path, fit.dataset.digests[row.path]) for row in rows)
    cells = ([number, *row[: len(columns)], mark] for number, row, mark in zip(itertools.count(1), rows, marks))
    # The mark tells Excel that it is UTF-8.
    write_text(table, "\N{BYTE ORDER MARK}" + format_csv(["number", *columns, CONTENT_ID_COLUMN], cells) + "\n")
    html.write_html(page, title, headline, [_seal(table), how, *sections])
    logger.info(f"{headline}. See {page}.")
    if rows:
        logger.info(f"Write the right class under `label` in {table}, or leave it blank. Then:\n{command}")


def _cards(fit: StoredFit, numbered: Sequence[tuple[int, Row]]) -> str:
    def card(path: str, caption: str) -> str:
        with open_image(fit.dataset.image_dir / path, fit.classifier.preprocessing.value_range) as (image, _):
            return html.card(image, path, caption)

    def of_row(number: int, row: Row) -> str:
        if row.same_as:
            return f"<div class=pair>{card(row.path, f'<b>{number}.</b> repeats')}{card(row.same_as, 'this one')}</div>"
        lines = [f"labeled {html.text(row.given)}"] if row.given else []
        if row.problem != _OUTLIER:
            lines.append(f"<b>{html.text(row.guess)}</b>?&nbsp;{row.probability:.0%}")
        return card(row.path, f"<b>{number}.</b> {'<br>'.join(lines)}")

    rest = f"<p>The table has {len(numbered) - _MOST_SHOWN:,} more.</p>" if len(numbered) > _MOST_SHOWN else ""
    return html.cards(of_row(*each) for each in numbered[:_MOST_SHOWN]) + rest
