"""The images that a run's model was trained on, which evaluation leaves out to prevent data leakage.

A run stores a digest of each in images.json, which finds exact duplicates, and a signature in signatures.npz, which
finds near-duplicates. Both work after the image files are gone.
"""

from collections.abc import Callable, Collection
from pathlib import Path
from zipfile import BadZipFile

import numpy as np

from semalign.data.dataset import Dataset, SeenImages
from semalign.data.digests import file_digests
from semalign.data.duplicates.identities import signatures_by_digest
from semalign.data.duplicates.signatures import SIGNATURE_BYTES, SIGNATURE_VERSION
from semalign.data.request import DataRequest
from semalign.errors import SemAlignError, count_of
from semalign.runs.run import SIGNATURES, Run
from semalign.utils.files import atomic_file
from semalign.utils.log import logger


def seen_by(run: Run, dataset: Dataset, request: DataRequest) -> SeenImages:
    """Return the images that a run was trained on, together with those that its initial weights were trained on.

    Args:
        run: The stored run.
        dataset: The dataset as it has just been read. If the run stored no signatures, they are computed from its
            training images, which are looked for under its stored root and then in this dataset's folder.
        request: The settings that the dataset was read with.
    """
    manifest = run.manifest(dataset)
    digests = {item.path: manifest.digests[item.path] for item in manifest.trained}
    groups = frozenset(manifest.groups[path] for path in digests if path in manifest.groups)

    def compute_signatures() -> dict[str, bytes]:
        """Read the image files, as a run on a benchmark or of an older format has stored no signatures."""
        signatures: dict[str, bytes] = {}
        for folder in dict.fromkeys([run.image_dir(run.stored_root), dataset.image_dir]):
            remaining = [path for path, digest in digests.items() if digest not in signatures]
            found = file_digests(folder, remaining, use_cache=bool(request.cache))
            unchanged = {path: digest for path, digest in found.items() if digest == digests[path]}
            signatures |= signatures_by_digest(folder, unchanged, request)
        if missing := len(set(digests.values()) - signatures.keys()):
            logger.warning(
                f"Cannot find {count_of(missing, 'training image')} of {run.path}. Exact duplicates are still left out "
                "of the evaluation, but near-duplicates may go unnoticed."
            )
        return signatures

    own_digests = frozenset(digests.values()) - {""}
    signatures = _signature_reader(run, own_digests) if run.file(SIGNATURES).exists() else compute_signatures
    own = SeenImages(own_digests, groups, signatures, is_complete=all(digests.values()))
    return own | seen_by_initial_weights(run, dataset)


def seen_by_initial_weights(run: Run, dataset: Dataset) -> SeenImages:
    """Return the images that the model in the run's MODEL.INIT_WEIGHTS was trained on, if it has one."""
    if not run.settings["MODEL.INIT_WEIGHTS"]:
        return SeenImages()
    manifest = run.manifest(dataset)
    signatures = _signature_reader(run, manifest.inherited) if run.file(SIGNATURES).exists() else dict
    return SeenImages(manifest.inherited, manifest.inherited_groups, signatures, manifest.inherited_is_complete)


def write_signatures(file: Path, dataset: Dataset, request: DataRequest) -> None:
    """Write signatures.npz, for the training images and the images that the initial weights were trained on."""
    trained = {item.path: dataset.digests[item.path] for item in dataset.train}
    signatures = dataset.seen.signatures() | signatures_by_digest(dataset.image_dir, trained, request)
    rows = np.frombuffer(b"".join(signatures.values()), np.uint8).reshape(-1, SIGNATURE_BYTES)
    with atomic_file(file) as output:
        np.savez(output, version=SIGNATURE_VERSION, digests=np.array(list(signatures), "S"), signatures=rows)


def _signature_reader(run: Run, wanted: Collection[str]) -> Callable[[], dict[str, bytes]]:
    """Return a function that reads the stored signatures of these digests, so they are read only if needed."""

    def read() -> dict[str, bytes]:
        try:
            with np.load(run.file(SIGNATURES)) as stored:
                digests, signatures = stored["digests"].astype(str).tolist(), stored["signatures"]
            rows = zip(digests, signatures.reshape(len(digests), SIGNATURE_BYTES), strict=True)
        except (OSError, ValueError, KeyError, EOFError, BadZipFile):
            raise SemAlignError(
                f"{run.file(SIGNATURES)} is damaged. Delete it; its content is then computed from the training images."
            ) from None
        return {digest: row.tobytes() for digest, row in rows if digest in wanted}

    return read
