"""What a user's folder holds: each image's label, domain and part, from its folders or from a table."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from semalign.config.option import AUTO
from semalign.data.digests import file_digests
from semalign.data.label_table import as_on_disk, read_label_table
from semalign.data.layouts import find_layout, read_layout
from semalign.data.listing import list_folder
from semalign.data.names import ONE_DOMAIN, Entry, check_spellings, missing_labels, part_named
from semalign.data.request import DataRequest
from semalign.errors import SemAlignError, some
from semalign.fingerprints import locate


@dataclass(frozen=True)
class Contents:
    root: Path
    entries: list[Entry]
    digests: dict[str, str]
    layout: str  # empty for a table
    passed_over: list[str]

    @cached_property
    def domains(self) -> list[str]:
        return sorted({entry.domain for entry in self.entries})


def read_contents(request: DataRequest) -> Contents:
    root = Path(request.root).expanduser().absolute()
    if not request.root or not root.is_dir():
        raise SemAlignError(f"--root must name the folder of your images; '{request.root}' is not a folder.")
    literal, where = request.literal_labels, root
    if request.table:
        if request.layout not in (AUTO, ""):
            raise SemAlignError("DATASET.TABLE takes the place of the folders. Leave out DATASET.LAYOUT.")
        where, layout, passed_over = Path(locate(request.table, request.root)), "", list[str]()
        entries = read_label_table(where, request.columns, literal=literal)
        entries = [entry._replace(path=as_on_disk(root, entry.path)) for entry in entries]
        if not request.columns:
            entries = _with_domains_as_parts(entries)
    else:
        paths, passed_over = list_folder(root, request.suffixes)
        is_guessed, needs_labels = request.layout in (AUTO, ""), request.needs_labels and not request.more_labels
        layout = find_layout(root, paths, needs_labels=needs_labels) if is_guessed else request.layout
        entries = read_layout(root, paths, layout, literal=literal, needs_labels=needs_labels)

    if not literal and (missing := missing_labels({entry.class_name for entry in entries}, where) - {""}):
        entries = [entry._replace(class_name="") if entry.class_name in missing else entry for entry in entries]
    check_spellings({entry.class_name for entry in entries}, "classes", where, only_case=literal)
    check_spellings({entry.domain for entry in entries}, "domains", where, only_case=literal)

    digests = file_digests(root, (entry.path for entry in entries), use_cache=bool(request.cache))
    if request.table and not any(digests.values()):
        raise SemAlignError(
            f"None of the {len(digests):,} images of {where} is in {root}: {some(digests, 3)}.\n"
            "The table's paths start at --root; check it."
        )
    return Contents(root, entries, digests, layout, passed_over)


def _with_domains_as_parts(entries: list[Entry]) -> list[Entry]:
    parts = {domain: part_named(domain) for domain in {entry.domain for entry in entries}}
    if not all(parts.values()) or "train" not in parts.values():
        return entries
    return [entry._replace(domain=ONE_DOMAIN, part=parts[entry.domain]) for entry in entries]
