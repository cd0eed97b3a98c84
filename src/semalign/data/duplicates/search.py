"""Find the image files that show the same image: in another format, resized, or compressed again.

`signatures.py` makes a small thumbnail of each image, and `same_image.py` holds the rule that compares two of them.
"""

import hashlib
import os
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
from tqdm import tqdm

from semalign.data.content_cache import ContentCache, read_checked, write_checked
from semalign.data.digests import NO_DIGEST
from semalign.data.duplicates.comparison import RULE_VERSION, Comparison, Rows
from semalign.data.duplicates.signatures import SIGNATURE_VERSION, signature_of
from semalign.data.images.decode import UnreadableImageError, open_full_precision
from semalign.utils.files import cache_dir, file_lock

_DAMAGED = b""  # cached in place of a signature, to tell a damaged file from one that met a transient error
_BETWEEN_SAVES = 4096  # images, so that a stopped command loses little
_CHUNK = 32  # images that a thread takes at once
_KEPT_ANSWERS = 32  # for the sets of images that were used last
_FIRST_ROUND = 512  # pairs


def signatures_of(
    folder: Path, paths: Mapping[str, str], *, use_cache: bool = True, workers: int = 4
) -> dict[str, bytes]:
    """The signature of each readable image, by its digest. `paths` maps each digest to one file under `folder`."""

    def compute(digests: list[str]) -> dict[str, bytes]:
        computed = {}
        for digest in digests:
            try:
                with open_full_precision(folder / paths[digest], digest) as image:
                    computed[digest] = signature_of(image)
            except UnreadableImageError as error:
                if not error.is_transient:
                    computed[digest] = _DAMAGED
        bar.update(len(digests))
        return computed

    cache, digests = _signature_cache(use_cache), sorted(paths.keys() - {NO_DIGEST})
    known = {digest: signature for digest, signature in cache.read(digests) if signature != _DAMAGED}
    unknown = [digest for digest in digests if digest not in known]
    bar = tqdm(total=len(unknown), desc="Finding duplicates", unit="image", leave=False, disable=None, delay=1)
    with bar, ThreadPoolExecutor(max(1, workers)) as threads:
        for start in range(0, len(unknown), _BETWEEN_SAVES):
            batch, computed = unknown[start : start + _BETWEEN_SAVES], dict[str, bytes]()
            for chunk in threads.map(compute, (batch[at : at + _CHUNK] for at in range(0, len(batch), _CHUNK))):
                computed |= chunk
            cache.write(computed)
            known |= computed
    return {digest: known[digest] for digest in paths if known.get(digest)}


def find_duplicates(
    digests: Collection[str], signatures: Callable[[], Mapping[str, bytes]], *, use_cache: bool = True
) -> dict[str, str]:
    """Map each digest that has a duplicate to the smallest digest of its set. A duplicate's duplicate is in the set.

    The answer is cached under the set of digests, and `signatures` is called only if it is not there.
    """
    ordered = sorted(set(digests) - {NO_DIGEST})
    if not use_cache:
        return _smallest_of_each_set(ordered, signatures())
    key = hashlib.sha256(" ".join([f"{SIGNATURE_VERSION} {RULE_VERSION}", *ordered]).encode()).hexdigest()[:32]
    path = cache_dir("duplicates") / f"{key}.json"
    if (answer := read_checked(path)) is not None:
        with suppress(OSError):  # another run has just removed it
            os.utime(path)
        return answer
    known = signatures()
    answer = _smallest_of_each_set(ordered, known)
    # The answer is final only if each image without a signature is known to be damaged.
    missing = [digest for digest in ordered if digest not in known]
    if dict(_signature_cache(True).read(missing)) == dict.fromkeys(missing, _DAMAGED):
        with file_lock(path.with_name("answers.lock")):
            write_checked(path, answer)
            for old in sorted(path.parent.glob("*.json"), key=lambda each: each.stat().st_mtime_ns)[:-_KEPT_ANSWERS]:
                old.unlink(missing_ok=True)
    return answer


def match_duplicates(new: Mapping[str, bytes], known: Mapping[str, bytes]) -> dict[str, list[str]]:
    """Map each digest of `new` that is a duplicate of some of `known` to those digests, in sorted order."""
    new_groups, known_groups = _by_signature(new), _by_signature(known)
    groups = [*new_groups.values(), *known_groups.values()]
    comparison = Comparison([*new_groups, *known_groups])
    new_rows, known_rows = np.split(np.arange(len(groups)), [len(new_groups)])
    found: dict[int, list[str]] = {}
    for sides in [(new_rows, known_rows), (known_rows, new_rows)]:
        for firsts, seconds in comparison.candidates(*sides):
            pairs = np.sort([firsts, seconds], axis=0)  # the new rows come before the known ones
            for new_row, known_row in pairs.T[comparison.are_duplicates(firsts, seconds)].tolist():
                found.setdefault(new_row, []).extend(groups[known_row])
    return {digest: sorted(found[row]) for row in sorted(found) for digest in groups[row]}


def _signature_cache(is_on: bool) -> ContentCache:
    return ContentCache("signatures", f"version-{SIGNATURE_VERSION}", is_on=is_on)


def _by_signature(signatures: Mapping[str, bytes]) -> dict[bytes, list[str]]:
    """Images with equal pixels have one signature, and are compared as one."""
    groups: dict[bytes, list[str]] = {}
    for digest, signature in signatures.items():
        groups.setdefault(signature, []).append(digest)
    return groups


def _smallest_of_each_set(ordered: list[str], signatures: Mapping[str, bytes]) -> dict[str, str]:
    groups = _by_signature({digest: signatures[digest] for digest in ordered if digest in signatures})
    sets: dict[int, list[str]] = {}
    for component, digests in zip(_components(list(groups)).tolist(), groups.values(), strict=True):
        sets.setdefault(component, []).extend(digests)
    # The digests were sorted, so the first of each set is its smallest.
    return {digest: members[0] for members in sets.values() if len(members) > 1 for digest in members}


def _components(signatures: list[bytes]) -> Rows:
    """A number for each signature, shared by those that a chain of duplicates connects."""
    comparison, rows = Comparison(signatures), np.arange(len(signatures))
    components = rows.copy()
    for firsts, seconds in comparison.candidates(rows, rows, components):
        # Compare a sample of the pairs at a time, and skip those that are connected by then. Thousands of copies of
        # one image then take thousands of comparisons, not millions.
        count = _FIRST_ROUND
        while (apart := components[firsts] != components[seconds]).any():
            firsts, seconds = firsts[apart], seconds[apart]
            sample = slice(None, None, (len(firsts) // count) | 1)
            same = comparison.are_duplicates(firsts[sample], seconds[sample])
            components[:] = _joined(components, firsts[sample][same], seconds[sample][same])
            firsts, seconds, count = np.delete(firsts, sample), np.delete(seconds, sample), 8 * count
    return components


def _joined(components: Rows, firsts: Rows, seconds: Rows) -> Rows:
    if not len(firsts):
        return components
    # Imported here, as a warm start does not need it.
    from scipy.sparse import coo_array, csgraph

    links = coo_array((np.ones(len(firsts)), (components[firsts], components[seconds])), shape=(len(components),) * 2)
    return csgraph.connected_components(links, directed=False)[1][components]
