"""Which files are duplicates of one image, and which images belong together, such as those of one patient."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from semalign.config.keys import EXACT
from semalign.data.duplicates.graph import connected_components
from semalign.data.duplicates.search import find_duplicates, signatures_of
from semalign.data.request import DataRequest


@dataclass(frozen=True)
class Identities:
    """The duplicates and groups among a dataset's files. Each mapping is by path; an absent path is linked to nothing.

    Two files are duplicates if they have the same pixels, or if one is the other resized or recompressed. A cluster is
    all the files that are linked through duplicates and groups. It is never divided between training and evaluation.

    Attributes:
        images: An image ID, which is the same for duplicates.
        clusters: A cluster ID, which is the same for duplicates and for images of one group.
        groups: The name of the file's group, such as a patient ID.
        possible_groups: The values of table columns that are not used as groups here, but may name the groups that a
            stored model was trained on.
    """

    images: Mapping[str, str] = field(default_factory=dict)
    clusters: Mapping[str, str] = field(default_factory=dict)
    groups: Mapping[str, str] = field(default_factory=dict)
    possible_groups: Mapping[str, tuple[str, ...]] = field(default_factory=dict)

    def image(self, path: str) -> str:
        """Return an ID that is the same for a file and all its duplicates."""
        return self.images.get(path) or path

    def cluster(self, path: str) -> str:
        """Return an ID that is the same for all files that are linked through duplicates and groups."""
        return self.clusters.get(path) or path


def find_identities(
    folder: Path, digests: Mapping[str, str], groups: Mapping[str, str], request: DataRequest
) -> Identities:
    """Find the duplicates among a dataset's files, and merge them with the groups into clusters.

    Args:
        folder: The folder that the paths are relative to.
        digests: The digest of each file, by path.
        groups: The group of each file that has one, by path.
        request: The dataset settings. DATASET.SEPARATE_COPIES chooses between near-duplicates (True), files with equal
            bytes ("exact") and no search (False).
    """
    images = dict(digests) if request.separate_copies else {}
    if request.separate_copies not in (False, EXACT):
        representatives = find_duplicates(
            digests.values(), lambda: signatures_by_digest(folder, digests, request), use_cache=bool(request.cache)
        )
        images |= {path: representatives[digest] for path, digest in digests.items() if digest in representatives}
    return Identities(images, _clusters(images, groups), groups)


def signatures_by_digest(folder: Path, digests: Mapping[str, str], request: DataRequest) -> dict[str, bytes]:
    """Return the near-duplicate signature of each readable image, by digest. `digests` maps paths to digests."""
    paths = {digest: path for path, digest in digests.items() if digest}
    return signatures_of(folder, paths, use_cache=bool(request.cache), workers=request.workers)


def _clusters(images: Mapping[str, str], groups: Mapping[str, str]) -> Mapping[str, str]:
    """Return each path's cluster ID: its connected component in the graph that links each image to its groups."""
    if not groups:
        return images
    image_ids = {path: images.get(path) or path for path in (*images, *groups)}
    # Group names and component numbers get a leading NUL, which no path or digest has, so that IDs cannot collide.
    edges = [(image_ids[path], f"\0{group}") for path, group in groups.items()]
    nodes = {name: index for index, name in enumerate(dict.fromkeys(name for edge in edges for name in edge))}
    firsts, seconds = np.array([[nodes[name] for name in edge] for edge in edges]).T
    components = connected_components(len(nodes), firsts, seconds).tolist()
    return {path: f"\0{components[nodes[image]]}" if image in nodes else image for path, image in image_ids.items()}
