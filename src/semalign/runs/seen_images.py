"""What a run's model has learnt from, kept so that those images are known when their files have gone."""

from collections.abc import Callable, Collection
from pathlib import Path
from zipfile import BadZipFile

import numpy as np

from semalign.data.dataset import Dataset, SeenImages
from semalign.data.digests import file_digests
from semalign.data.duplicates.identities import signatures_by_digest
from semalign.data.duplicates.signatures import SIGNATURE_BYTES, SIGNATURE_VERSION
from semalign.data.request import DataRequest
from semalign.errors import SemAlignError
from semalign.runs.run import SIGNATURES, Run
from semalign.utils.files import atomic_file
from semalign.utils.log import logger


def seen_by(run: Run, today: Dataset, request: DataRequest) -> SeenImages:
    """The run's training images, and all that its first weights had learnt from."""
    manifest = run.manifest(today)
    digests = {item.path: manifest.digests[item.path] for item in manifest.trained}
    groups = frozenset(manifest.groups[path] for path in digests if path in manifest.groups)

    def from_the_files() -> dict[str, bytes]:
        """A run on a benchmark, or of an earlier format, has stored no signatures."""
        signatures: dict[str, bytes] = {}
        for folder in dict.fromkeys([run.image_dir(run.stored_root), today.image_dir]):
            lacking = [path for path, digest in digests.items() if digest not in signatures]
            found = file_digests(folder, lacking, use_cache=bool(request.cache))
            unchanged = {path: digest for path, digest in found.items() if digest == digests[path]}
            signatures |= signatures_by_digest(folder, unchanged, request)
        if gone := len(set(digests.values()) - signatures.keys()):
            logger.warning(
                f"{gone:,} training images of {run.path} are no longer where they were, so only their exact copies "
                "can be left out of a score."
            )
        return signatures

    own = frozenset(digests.values()) - {""}
    signatures = _stored_signatures(run, own) if run.file(SIGNATURES).exists() else from_the_files
    return SeenImages(own, groups, signatures, is_complete=all(digests.values())) | inherited_by(run, today)


def inherited_by(run: Run, today: Dataset) -> SeenImages:
    """What the run's MODEL.INIT_WEIGHTS had learnt from."""
    if not run.settings["MODEL.INIT_WEIGHTS"]:
        return SeenImages()
    manifest = run.manifest(today)
    signatures = _stored_signatures(run, manifest.inherited) if run.file(SIGNATURES).exists() else dict
    return SeenImages(manifest.inherited, manifest.inherited_groups, signatures, manifest.inherited_is_complete)


def write_signatures(file: Path, dataset: Dataset, request: DataRequest) -> None:
    """Of the training images, and of those that the first weights had learnt from."""
    trained = {item.path: dataset.digests[item.path] for item in dataset.train}
    signatures = dataset.seen.signatures() | signatures_by_digest(dataset.image_dir, trained, request)
    rows = np.frombuffer(b"".join(signatures.values()), np.uint8).reshape(-1, SIGNATURE_BYTES)
    with atomic_file(file) as output:
        np.savez(output, version=SIGNATURE_VERSION, digests=np.array(list(signatures), "S"), signatures=rows)


def _stored_signatures(run: Run, wanted: Collection[str]) -> Callable[[], dict[str, bytes]]:
    def read() -> dict[str, bytes]:
        try:
            with np.load(run.file(SIGNATURES)) as stored:
                digests, signatures = stored["digests"].astype(str).tolist(), stored["signatures"]
            rows = zip(digests, signatures.reshape(len(digests), SIGNATURE_BYTES), strict=True)
        except (OSError, ValueError, KeyError, EOFError, BadZipFile):
            raise SemAlignError(
                f"{run.file(SIGNATURES)} is damaged. Delete it, and it is made again from the training images."
            ) from None
        return {digest: row.tobytes() for digest, row in rows if digest in wanted}

    return read
