"""Find near-duplicate images: files that show the same image in another format, size or compression.

`find_duplicates` clusters the images of one set, and `match_duplicates` looks up the images of one set in another. Both
work on the thumbnails of `signatures.py`, and leave the search and the decision for each pair to `comparison.py`.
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
from semalign.data.duplicates.graph import connected_components
from semalign.data.duplicates.signatures import SIGNATURE_VERSION, signature_of
from semalign.data.images.decode import UnreadableImageError, open_full_precision
from semalign.utils.files import cache_dir, file_lock

_DAMAGED = b""  # cached in place of a signature, to tell a damaged file from one that met a transient error
_IMAGES_PER_SAVE = 4096  # signatures are cached this often, so that an interrupted command loses little
_IMAGES_PER_TASK = 32
_MAX_CACHED_RESULTS = 32  # of `find_duplicates`; the least recently used are deleted
_FIRST_SAMPLE_PAIRS = 512  # see `_duplicate_components`


def find_duplicates(
    digests: Collection[str], signatures: Callable[[], Mapping[str, bytes]], *, use_cache: bool = True
) -> dict[str, str]:
    """Cluster a set of images into near-duplicates. A duplicate of a duplicate is in the same cluster.

    Args:
        digests: The digests of the image files.
        signatures: A function that returns their signatures by digest. It is not called if the result is cached.
        use_cache: Whether to cache the result for this set of digests.

    Returns:
        For each digest that has a duplicate, the smallest digest of its cluster.
    """
    sorted_digests = sorted(set(digests) - {NO_DIGEST})
    if not use_cache:
        return _representatives(sorted_digests, signatures())
    key = hashlib.sha256(" ".join([f"{SIGNATURE_VERSION} {RULE_VERSION}", *sorted_digests]).encode()).hexdigest()[:32]
    path = cache_dir("duplicates") / f"{key}.json"
    if (cached := read_checked(path)) is not None:
        with suppress(OSError):  # another run has just removed it
            os.utime(path)
        return cached
    known = signatures()
    result = _representatives(sorted_digests, known)
    # Cache the result only if every image without a signature is damaged. After a transient error it may change.
    missing = [digest for digest in sorted_digests if digest not in known]
    if dict(_signature_cache(is_on=True).read(missing)) == dict.fromkeys(missing, _DAMAGED):
        with file_lock(path.with_name("answers.lock")):
            write_checked(path, result)
            oldest_first = sorted(path.parent.glob("*.json"), key=lambda file: file.stat().st_mtime_ns)
            for file in oldest_first[:-_MAX_CACHED_RESULTS]:
                file.unlink(missing_ok=True)
    return result


def match_duplicates(new: Mapping[str, bytes], known: Mapping[str, bytes]) -> dict[str, list[str]]:
    """Look up new images among known ones. Unlike in `find_duplicates`, only direct matches count.

    Args:
        new: The signatures of the images to look up, by digest.
        known: The signatures of the images to search, by digest.

    Returns:
        For each digest of `new` that has near-duplicates in `known`, the sorted digests of those.
    """
    new_digests, known_digests = _digests_by_signature(new), _digests_by_signature(known)
    digests_by_row = [*new_digests.values(), *known_digests.values()]
    comparison = Comparison([*new_digests, *known_digests])
    new_rows, known_rows = np.split(np.arange(len(digests_by_row)), [len(new_digests)])
    matches: dict[int, list[str]] = {}
    for queries, others in [(new_rows, known_rows), (known_rows, new_rows)]:
        for firsts, seconds in comparison.candidates(queries, others):
            pairs = np.sort([firsts, seconds], axis=0)  # the new rows come before the known ones
            for new_row, known_row in pairs.T[comparison.are_duplicates(firsts, seconds)].tolist():
                matches.setdefault(new_row, []).extend(digests_by_row[known_row])
    return {digest: sorted(matches[row]) for row in sorted(matches) for digest in digests_by_row[row]}


def signatures_of(
    folder: Path, paths: Mapping[str, str], *, use_cache: bool = True, workers: int = 4
) -> dict[str, bytes]:
    """Compute the signatures of image files, or read them from the cache.

    Args:
        folder: The folder that the paths are relative to.
        paths: One file for each digest.
        use_cache: Whether to read and update the cache of signatures.
        workers: The number of threads that decode.

    Returns:
        The signatures by digest. Unreadable images are omitted.
    """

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

    cache = _signature_cache(is_on=use_cache)
    digests = sorted(paths.keys() - {NO_DIGEST})
    known = {digest: signature for digest, signature in cache.read(digests) if signature != _DAMAGED}
    unknown = [digest for digest in digests if digest not in known]
    bar = tqdm(total=len(unknown), desc="Finding duplicates", unit="image", leave=False, disable=None, delay=1)
    with bar, ThreadPoolExecutor(max(1, workers)) as threads:
        for start in range(0, len(unknown), _IMAGES_PER_SAVE):
            batch = unknown[start : start + _IMAGES_PER_SAVE]
            tasks = (batch[index : index + _IMAGES_PER_TASK] for index in range(0, len(batch), _IMAGES_PER_TASK))
            computed: dict[str, bytes] = {}
            for signatures in threads.map(compute, tasks):
                computed |= signatures
            cache.write(computed)
            known |= computed
    return {digest: known[digest] for digest in paths if known.get(digest)}


def _signature_cache(*, is_on: bool) -> ContentCache:
    return ContentCache("signatures", f"version-{SIGNATURE_VERSION}", is_on=is_on)


def _digests_by_signature(signatures: Mapping[str, bytes]) -> dict[bytes, list[str]]:
    """Invert the mapping, so that images with equal pixels, and thus one signature, are compared only once."""
    digests: dict[bytes, list[str]] = {}
    for digest, signature in signatures.items():
        digests.setdefault(signature, []).append(digest)
    return digests


def _representatives(sorted_digests: list[str], signatures: Mapping[str, bytes]) -> dict[str, str]:
    """Map each digest that has a duplicate to the smallest digest of its cluster."""
    distinct = _digests_by_signature({digest: signatures[digest] for digest in sorted_digests if digest in signatures})
    clusters: dict[int, list[str]] = {}
    for component, digests in zip(_duplicate_components(list(distinct)).tolist(), distinct.values(), strict=True):
        clusters.setdefault(component, []).extend(digests)
    # The digests were sorted, so the first of each cluster is its smallest.
    return {digest: members[0] for members in clusters.values() if len(members) > 1 for digest in members}


def _duplicate_components(signatures: list[bytes]) -> Rows:
    """Return a component number for each signature, which is the same for all that a chain of duplicates connects."""
    comparison = Comparison(signatures)
    rows = np.arange(len(signatures))
    components = rows.copy()
    for firsts, seconds in comparison.candidates(rows, rows, components):
        # Compare a growing sample of the pairs at a time, and skip the pairs that are connected by then. Thousands of
        # duplicates of one image then take thousands of comparisons, not millions.
        sample_size = _FIRST_SAMPLE_PAIRS
        while (unconnected := components[firsts] != components[seconds]).any():
            firsts, seconds = firsts[unconnected], seconds[unconnected]
            sample = slice(None, None, (len(firsts) // sample_size) | 1)
            is_duplicate = comparison.are_duplicates(firsts[sample], seconds[sample])
            if is_duplicate.any():
                edges = components[firsts[sample][is_duplicate]], components[seconds[sample][is_duplicate]]
                # In place, because `candidates` reads this array between batches.
                components[:] = connected_components(len(components), *edges)[components]
            firsts, seconds = np.delete(firsts, sample), np.delete(seconds, sample)
            sample_size *= 8
    return components
