"""Batch samplers for training: an equal number of images from each domain, or from each class."""

import random
from collections.abc import Iterator, Sequence
from typing import Generic, TypeVar

T = TypeVar("T")
U = TypeVar("U")


class DomainSampler(Generic[T]):
    """Draws batches with the same number of entries from each domain, without replacement.

    From the same random state it gives the same batches as Dassl's SeqDomainSampler. It also accepts a domain that is
    too small for one batch: that domain's entries are repeated, and it does not shorten the pass.

    Attributes:
        domains: The entries of each domain.
        per_domain: The number of entries that each domain contributes to a batch.
    """

    def __init__(self, domains: Sequence[Sequence[T]], per_domain: int) -> None:
        self.domains = domains
        self.per_domain = per_domain

    def __len__(self) -> int:
        """Return the number of batches in a pass, which ends when a domain has too few entries left for another."""
        return min(
            (len(domain) // self.per_domain for domain in self.domains if len(domain) >= self.per_domain), default=1
        )

    def one_pass(self, rng: random.Random) -> Iterator[list[T]]:
        """Yield the batches of one pass. Each holds the first domain's entries, then the second's, and so on."""
        remaining = [list(domain) for domain in self.domains]
        for _ in range(len(self)):
            yield [entry for domain in remaining for entry in self._take(domain, rng)]

    def endless(self, rng: random.Random) -> Iterator[list[T]]:
        """Yield batches forever, one pass after another."""
        while True:
            yield from self.one_pass(rng)

    def _take(self, remaining: list[T], rng: random.Random) -> list[T]:
        """Remove one batch's entries from a domain and return them. A domain that is too small is repeated instead."""
        if len(remaining) < self.per_domain:
            return (rng.sample(remaining, len(remaining)) * self.per_domain)[: self.per_domain]
        positions = rng.sample(range(len(remaining)), self.per_domain)
        taken = [remaining[position] for position in positions]
        for position in sorted(positions, reverse=True):
            del remaining[position]
        return taken


def class_balanced_batches(classes: Sequence[Sequence[T]], batch_size: int, rng: random.Random) -> Iterator[list[T]]:
    """Yield class-balanced batches forever: the classes take turns in random order, whatever their sizes.

    Args:
        classes: The entries of each class.
        batch_size: The number of entries in a batch.
        rng: The source of all shuffles.
    """

    def shuffled_cycle(entries: Sequence[U]) -> Iterator[U]:
        while True:
            yield from rng.sample(entries, len(entries))

    class_streams = shuffled_cycle([shuffled_cycle(entries) for entries in classes])
    while True:
        yield [next(next(class_streams)) for _ in range(batch_size)]
