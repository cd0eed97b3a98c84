"""The tasks of a sweep on one dataset: each label budget, target and choice of sources."""

import itertools
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from semalign.config.keys import SHARED_OPTIONS
from semalign.config.translation import DASSLS_BENCHMARKS
from semalign.config.tree import Settings, read_dataset_settings, read_settings
from semalign.data.benchmarks import BENCHMARKS, dataset_config
from semalign.data.contents import read_contents
from semalign.data.names import FOLDER
from semalign.data.readers import labels_in_all
from semalign.data.request import DataRequest
from semalign.engine.configure import build_config
from semalign.errors import SemAlignError, unknown
from semalign.log import only_from

BUDGET, SOURCES, TARGETS = "DATASET.NUM_LABELED", "DATASET.SOURCE_DOMAINS", "DATASET.TARGET_DOMAINS"

SourceChoice = int | Sequence[str]  # every choice of so many, or these


@dataclass(frozen=True)
class Task:
    dataset: str
    dataset_settings: Settings
    fits_settings: Settings  # those of them that hold for a fit
    num_labeled: int | None  # None leaves it to the settings
    target: str  # empty: none
    sources: tuple[str, ...]  # empty: all the others


def benchmarks_domains(name: str) -> Sequence[str]:
    """Those of any other dataset are not known without its images."""
    kind = str(read_settings(dataset_config(name)).get("DATASET.NAME", ""))
    benchmark = BENCHMARKS.get(DASSLS_BENCHMARKS.get(kind, kind))
    return benchmark.domains if benchmark else ()


def tasks_of(
    name: str, given: Settings, labels_per_class: Sequence[int], targets: Sequence[str], sources: Sequence[SourceChoice]
) -> Iterator[Task]:
    """`given` has the settings that reach every run. A folder is read only where the sweep does not say enough."""
    dataset, of_fits = read_settings(dataset_config(name)), read_dataset_settings(dataset_config(name))
    data = {key: value for key, value in (dataset | given).items() if key.startswith("DATASET.")}
    kind, domains = data.get("DATASET.NAME"), benchmarks_domains(name)
    if not domains and kind != FOLDER and (labels_per_class or sources):
        raise SemAlignError(f"labels_per_class and sources are for the benchmarks and for folders, not for {name}.")
    if domains:
        if not (targets := [domain for domain in domains if domain in targets or not targets]):
            return  # they are another benchmark's
    elif kind == FOLDER and (sources or (data.get("DATASET.PROTOCOL") == "paper" and not targets)):
        with only_from(logging.ERROR):
            domains = read_contents(DataRequest.from_config(build_config(data))).domains
        named_sources = SHARED_OPTIONS[SOURCES].parse(SOURCES, data.get(SOURCES, ()))
        if data.get("DATASET.PROTOCOL") == "paper" and len(domains) > 1:
            targets = targets or [domain for domain in domains if domain not in named_sources]
    places = [(target, chosen) for target in targets or [""] for chosen in _choices(sources, domains, target)]
    cells = {place: _cells(data, *place) for place in places} if labels_per_class else {}
    for per_class, place in itertools.product(labels_per_class or [0], places):
        yield Task(name, dataset, of_fits, per_class * cells[place] if per_class else None, *place)


def _cells(data: Settings, target: str, sources: tuple[str, ...]) -> int:
    """The labels that one for each class and source comes to. For a folder, that takes reading it."""
    domains = {TARGETS: [target] if target else []} | ({SOURCES: sources} if sources else {})
    return labels_in_all(build_config(data | domains), 1)


def _choices(sources: Sequence[SourceChoice], domains: Sequence[str], target: str) -> list[tuple[str, ...]]:
    others, found = [domain for domain in domains if domain != target], list[tuple[str, ...]]()
    for choice in sources:
        if isinstance(choice, int):
            if choice > len(others):
                raise SemAlignError(f"`sources` asks for {choice}, but there are {len(others)} beside the target.")
            found += itertools.combinations(others, choice)
        elif strangers := [name for name in choice if name not in domains]:
            raise unknown("domain", strangers[0], domains)
        elif target not in choice:
            found.append(tuple(domain for domain in others if domain in choice))
    return list(dict.fromkeys(() if len(each) == len(others) else each for each in found)) if sources else [()]
