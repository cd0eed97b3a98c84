"""Which images make up each step."""

import random
from collections.abc import Iterator, Sequence
from typing import Generic, TypeVar

T = TypeVar("T")
U = TypeVar("U")


class DomainSampler(Generic[T]):
    """Draws `share` entries from each domain for a step, without replacement.

    From the same random state it gives what Dassl's SeqDomainSampler gives. It also serves a domain
    that is smaller than its share: that one is repeated, and does not cut the pass short.
    """

    def __init__(self, domains: Sequence[Sequence[T]], share: int) -> None:
        self.domains = domains
        self.share = share

    def __len__(self) -> int:
        """Steps in a pass: until a domain has less than its share left."""
        return min((len(domain) // self.share for domain in self.domains if len(domain) >= self.share), default=1)

    def one_pass(self, rng: random.Random) -> Iterator[list[T]]:
        remaining = [list(domain) for domain in self.domains]
        for _ in range(len(self)):
            yield [entry for domain in remaining for entry in self._take(domain, rng)]

    def endless(self, rng: random.Random) -> Iterator[list[T]]:
        while True:
            yield from self.one_pass(rng)

    def _take(self, remaining: list[T], rng: random.Random) -> list[T]:
        if len(remaining) < self.share:
            return (rng.sample(remaining, len(remaining)) * self.share)[: self.share]
        positions = rng.sample(range(len(remaining)), self.share)
        taken = [remaining[position] for position in positions]
        for position in sorted(positions, reverse=True):
            del remaining[position]
        return taken


def balanced_steps(classes: Sequence[Sequence[T]], share: int, rng: random.Random) -> Iterator[list[T]]:
    """Steps without end of `share` entries, in which the classes take turns whatever their sizes."""

    def shuffled_again_and_again(entries: Sequence[U]) -> Iterator[U]:
        while True:
            yield from rng.sample(entries, len(entries))

    turns = shuffled_again_and_again([shuffled_again_and_again(entries) for entries in classes])
    while True:
        yield [next(next(turns)) for _ in range(share)]
