"""Which files are one image, and which images belong together, as those of one patient do."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from semalign.config.keys import EXACT
from semalign.data.duplicates.search import find_duplicates, signatures_of
from semalign.data.request import DataRequest


@dataclass(frozen=True)
class Identities:
    """Each mapping is by path. A path that is absent stands alone.

    Files of one image are copies: they have the same pixels, or one is the other resized or compressed again.
    A cluster is all the files that copies and groups link. It stays on one side of every split.
    """

    images: Mapping[str, str] = field(default_factory=dict)
    clusters: Mapping[str, str] = field(default_factory=dict)
    groups: Mapping[str, str] = field(default_factory=dict)
    possible_groups: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # as in `Entry`

    def image(self, path: str) -> str:
        return self.images.get(path) or path

    def cluster(self, path: str) -> str:
        return self.clusters.get(path) or path


def find_identities(
    folder: Path, digests: Mapping[str, str], groups: Mapping[str, str], request: DataRequest
) -> Identities:
    """Find the copies among these files, as DATASET.SEPARATE_COPIES asks, and link them with their groups."""
    images = dict(digests) if request.separate_copies else {}
    if request.separate_copies not in (False, EXACT):
        originals = find_duplicates(
            set(digests.values()) - {""},
            lambda: signatures_by_digest(folder, digests, request),
            use_cache=bool(request.cache),
        )
        images |= {path: originals[digest] for path, digest in digests.items() if digest in originals}
    return Identities(images, _clusters(images, groups), groups)


def signatures_by_digest(folder: Path, digests: Mapping[str, str], request: DataRequest) -> dict[str, bytes]:
    """The signatures of these files, whose `digests` are by path."""
    paths = {digest: path for path, digest in digests.items() if digest}
    return signatures_of(folder, paths, use_cache=bool(request.cache), workers=request.workers)


def _clusters(images: Mapping[str, str], groups: Mapping[str, str]) -> Mapping[str, str]:
    """The connected components of the graph that links each image to its groups."""
    if not groups:
        return images
    from scipy.sparse import coo_array, csgraph  # slow to import, and most datasets have no groups

    links = [(images.get(path) or path, f"\0{group}") for path, group in groups.items()]  # no path starts with NUL
    nodes = {name: number for number, name in enumerate(dict.fromkeys(name for link in links for name in link))}
    ends = np.array([[nodes[name] for name in link] for link in links]).T
    graph = coo_array((np.ones(len(links)), tuple(ends)), shape=(len(nodes), len(nodes)))
    components = csgraph.connected_components(graph, directed=False)[1].tolist()
    of_paths = {path: images.get(path) or path for path in (*images, *groups)}
    return {path: f"\0{components[nodes[image]]}" if image in nodes else image for path, image in of_paths.items()}
