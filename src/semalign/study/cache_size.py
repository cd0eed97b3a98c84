"""How much of the disk a sweep's decoded images will take, known without the images."""

from collections.abc import Hashable

from semalign.config.config import Config
from semalign.data.benchmarks import BENCHMARKS


def cached_parts(cfg: Config) -> dict[Hashable, int]:
    """Bytes, by what runs must share to share them: a domain is stored once as a source, and once as a target.

    Empty for a folder, whose size only its images tell.
    """
    data, (height, width) = cfg.DATASET, cfg.INPUT.SIZE
    if data.NAME not in BENCHMARKS or not data.CACHE:
        return {}
    benchmark = BENCHMARKS[data.NAME]
    return {
        (data.NAME, domain, domain in data.TARGET_DOMAINS, height, width): images * height * width * 3
        for domain, images in zip(benchmark.domains, benchmark.domain_sizes, strict=True)
        if domain in data.TARGET_DOMAINS or domain in (data.SOURCE_DOMAINS or benchmark.domains)
    }
