"""The images that Dassl's SeqDomainSampler puts in each batch of an epoch."""

import random

from support import needs_dassl

from official.stored import store_if_asked, stored
from official.tensors import generator
from semalign.data.loading.sampling import DomainSampler

DOMAINS, SHARE, SEEDS = 3, 16, range(5)


def domain_of_each_image(seed):
    return generator(f"domains {seed}").integers(DOMAINS, size=300).tolist()


@needs_dassl
def test_dassl_gives_the_stored_indices():
    from dassl.data.datasets import Datum
    from dassl.data.samplers import SeqDomainSampler

    indices = {}
    for seed in SEEDS:
        images = [Datum(__file__, domain=domain) for domain in domain_of_each_image(seed)]
        sampler = SeqDomainSampler(images, DOMAINS * SHARE)
        random.seed(seed)
        indices[f"seed {seed}"] = list(sampler)
    store_if_asked("sampler", indices)
    assert indices == stored("sampler")


def test_our_sampler_gives_the_stored_indices():
    indices = {}
    for seed in SEEDS:
        members = [[] for _ in range(DOMAINS)]
        for index, domain in enumerate(domain_of_each_image(seed)):
            members[domain].append(index)
        batches = DomainSampler(members, SHARE).one_pass(random.Random(seed))
        indices[f"seed {seed}"] = [index for batch in batches for index in batch]
    assert indices == stored("sampler")
