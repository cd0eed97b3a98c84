"""Reading a sweep's YAML file. docs/reproducing.md describes it."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from semalign.config.option import Option
from semalign.config.tree import Settings, find_config, flatten, read_settings
from semalign.errors import SemAlignError, unknown
from semalign.files import read_yaml
from semalign.study.grid import Grid, Row, refuse_coordinates
from semalign.study.points import random_points
from semalign.study.result_files import REFERENCES
from semalign.study.tasks import SourceChoice, benchmarks_domains

_LISTS = {
    "datasets": Option((), "benchmarks' keys, or dataset config files"),
    "labels_per_class": Option((), "for each source domain", item=int, minimum=1),
    "targets": Option((), "empty is every domain of a benchmark"),
    "seeds": Option((1,), "each decides a split", item=int, minimum=0),
}
_ROW_KEYS = ("trainer", "label", "config", "settings")


def read_grid(name: str | Path) -> Grid:
    path = find_config(name)
    content = read_yaml(path, only_text=True)
    try:
        _refuse_other_keys(content, ["trainers", "references", *_LISTS, "sources", "settings", "grid", "random"])
        lists = {key: option.parse(key, content.get(key, option.default)) for key, option in _LISTS.items()}
        rows = [_read_row(entry) for entry in _as_list(content.get("trainers") or [])]
        rows += [_reference(name) for name in Option((), "").parse("references", content.get("references") or [])]
        sources = [_read_sources(entry) for entry in _as_list(content.get("sources") or [])]
        drawn = random_points(_read_section(content, "random"))
        varied = {key: _as_list(values) for key, values in _read_section(content, "grid").items()}
        for key, values in {"trainers": rows, "datasets": lists["datasets"], "seeds": lists["seeds"], **varied}.items():
            if not values:
                raise SemAlignError(f"`{key}` needs at least one entry.")
        if both := sorted(varied.keys() & drawn[0].keys()):
            raise SemAlignError(f"{both[0]} is under both `grid` and `random`. Keep one.")
        domains = [benchmarks_domains(name) for name in lists["datasets"]]
        known = [domain for each in domains for domain in each]
        if all(domains) and (strangers := [name for name in lists["targets"] if name not in known]):
            raise unknown("target of this sweep", strangers[0], known)
        settings = _read_section(content, "settings")
        return Grid(rows, **lists, sources=sources, settings=settings, varied=varied, drawn=drawn)
    except SemAlignError as error:
        raise SemAlignError(f"{path}: {error}") from None


def _read_row(entry: Any) -> Row:
    entry = entry if isinstance(entry, dict) else {"trainer": entry}
    _refuse_other_keys(entry, _ROW_KEYS)
    trainer, label, config = (Option("", "").parse(key, entry.get(key, "")) for key in _ROW_KEYS[:3])
    if not trainer:
        raise SemAlignError(f"The entry {entry} of `trainers` needs a `trainer`.")
    return Row(trainer, label, read_settings(config) if config else {}, _read_section(entry, "settings"))


def _reference(name: str) -> Row:
    if name not in REFERENCES:
        raise unknown("reference", name, REFERENCES)
    label, settings = REFERENCES[name]
    return Row("ERM", label, {}, settings)


def _read_sources(entry: Any) -> SourceChoice:
    if isinstance(entry, list) and entry:
        return Option((), "").parse("sources", entry)
    if not (isinstance(entry, str) and entry.isdecimal() and int(entry)):
        raise SemAlignError(f"`sources` takes numbers of them, or lists as in [[photo], [photo, sketch]], not {entry}.")
    return int(entry)


def _read_section(content: Mapping[str, Any], name: str) -> Settings:
    section = content.get(name) or {}
    if not isinstance(section, dict):
        raise SemAlignError(f"`{name}` must hold `KEY: value` lines.")
    refuse_coordinates(flatten(section), f"`{name}`")
    return flatten(section)


def _refuse_other_keys(content: Mapping[Any, Any], known: Sequence[str]) -> None:
    for key in content:
        if key not in known:
            raise unknown("entry", str(key), known)


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
