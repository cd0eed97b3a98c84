"""A fit's mathematics, on made-up features whose classes and domains are known."""

import numpy as np
import pytest
import torch
from scipy.optimize import minimize_scalar
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression
from torch.nn import functional as F

from semalign.fitting.active_learning import select_for_labeling
from semalign.fitting.calibration import calibrate, calibration_scale, fit_logit_scale
from semalign.fitting.cross_validation import accuracy_by_domain, is_near_chance
from semalign.fitting.ensemble import fit_ensemble
from semalign.fitting.feature_set import FeatureSet
from semalign.fitting.heads import lda_head, linear_probe_head
from semalign.fitting.label_errors import find_label_errors
from semalign.models.ood import DomainShiftDetector

WIDTH, CLASSES = 96, 5


class World:
    """An image is its class, its domain and noise. Classes and domains beyond the sources' are there to be new."""

    def __init__(self, seed, noise=0.25):
        self.rng, self.noise = torch.Generator().manual_seed(seed), noise
        self.classes, self.domains = torch.linalg.qr(torch.randn(WIDTH, 14, generator=self.rng)).Q.T.split([10, 4])
        self.text = self.classes[:CLASSES]

    def images(self, domain, each=40, classes=range(CLASSES)):
        labels = torch.tensor(classes).repeat(each)
        noise = self.noise * torch.randn(len(labels), WIDTH, generator=self.rng)
        return F.normalize(self.classes[labels] + self.domains[domain] + noise), labels

    def sources(self, labels_per_class, domains=3, each=40):
        features, labels = map(torch.cat, zip(*(self.images(domain, each) for domain in range(domains)), strict=True))
        self.truth, rows = labels, torch.arange(len(labels))
        shown = torch.where(rows % (each * CLASSES) < labels_per_class * CLASSES, labels, -1)
        return FeatureSet(features, shown, rows // (each * CLASSES), CLASSES)

    def accuracy(self, head):
        features, labels = World.images(self, 3, 200)
        return 100 * float((head(features).argmax(1) == labels).float().mean())


def probe_of(sources):
    labeled = sources[sources.is_labeled]
    return linear_probe_head(labeled.features, labeled.labels, CLASSES)


def trusted(sources, text=None):
    ensemble = fit_ensemble(sources, text)
    return calibrate(ensemble, sources, calibration_scale(ensemble))


@pytest.mark.parametrize("classes", [[0, 1, 2, 3, 4], [1, 3]])
def test_the_plain_probe_is_scikit_learns(classes):
    features, labels = World(0).images(0, 3, classes)
    theirs = LogisticRegression(C=10).fit(features, labels).predict_proba(features)
    np.testing.assert_allclose(
        linear_probe_head(features, labels, CLASSES)(features)[:, classes].softmax(1), theirs, atol=1e-4
    )


def test_the_discriminant_is_scikit_learns_at_the_same_shrinkage():
    features, labels = World(0).images(0)
    extra = 0.1 + 0.8 * WIDTH / len(labels)
    theirs = LinearDiscriminantAnalysis("lsqr", shrinkage=extra / (1 + extra)).fit(features.double(), labels)
    ours = lda_head(features, F.one_hot(labels).float())(features) * (1 + extra)
    np.testing.assert_allclose(ours.softmax(1), theirs.predict_proba(features.double()), atol=2e-3)


@pytest.mark.parametrize("seed", range(3))
def test_unlabeled_images_and_names_each_gain_and_wrong_names_do_no_harm(seed):
    world = World(seed)
    sources = world.sources(1)
    nameless, named, misnamed = (fit_ensemble(sources, text) for text in (None, world.text, world.text.roll(1, 0)))
    assert world.accuracy(probe_of(sources)) + 10 < world.accuracy(nameless.head) < world.accuracy(named.head) + 1
    assert named.shares["names"] > 0.3 and "names" not in misnamed.shares
    assert torch.equal(misnamed.head.weight, nameless.head.weight)


def test_unlabeled_images_of_other_classes_do_no_harm():
    world = World(0)
    labeled = world.sources(10, each=10)
    strays, _ = world.images(0, 150, range(CLASSES, 10))
    parts = [
        (labeled.features, strays),
        (labeled.labels, torch.full([750], -1)),
        (labeled.domains, torch.zeros(750).long()),
    ]
    sources = FeatureSet(*map(torch.cat, parts), CLASSES)
    assert world.accuracy(fit_ensemble(sources, None).head) > world.accuracy(probe_of(sources)) - 2


def test_names_alone_will_do_and_fill_in_for_a_class_without_labels():
    world = World(0)
    assert world.accuracy(fit_ensemble(world.sources(0), world.text).head) > 95
    sources = world.sources(3)
    sources.labels[sources.labels == 4] = -1
    assert world.accuracy(fit_ensemble(sources, world.text).head) > 95
    head, _ = trusted(sources)
    assert 4 not in head(sources.features).argmax(1) and 70 < world.accuracy(head) <= 80


@pytest.mark.parametrize(("labels", "domains", "each"), [(1, 1, 1), (1, 1, 9), (2, 1, 2), (1, 9, 1), (0, 1, 1)])
def test_the_smallest_sources_give_a_finite_model_that_knows_its_labels(labels, domains, each):
    world = World(0, noise=0.05)
    world.domains = world.domains.repeat(3, 1)
    sources = world.sources(labels, domains, each)
    head, doubt = trusted(sources, None if labels else world.text)
    assert torch.equal(head(sources.features).argmax(1), world.truth)
    assert not doubt.is_unsure(sources.features, head(sources.features)).any()


def test_the_temperature_is_the_likeliest_one():
    rng = torch.Generator().manual_seed(0)
    logits = torch.randn(4000, 4, generator=rng)
    labels = (2.5 * logits).softmax(1).multinomial(1, generator=rng)[:, 0]
    best = minimize_scalar(lambda scale: float(F.cross_entropy(scale * logits, labels)), bounds=(0, 9)).x
    assert fit_logit_scale(logits, labels) == pytest.approx(best, rel=0.04)


def test_probabilities_hold_in_a_new_domain():
    world = World(0, noise=0.4)
    head, _ = trusted(world.sources(20))
    confidence = 100 * float(head(world.images(3, 200)[0]).softmax(1).amax(1).mean())
    # A little modest: the heads of its trial had one source less.
    assert confidence - 2 < world.accuracy(head) < confidence + 8 < 95


def test_a_new_class_is_unsure_and_a_new_domain_has_only_shifted():
    world = World(0, noise=0.1)
    head, doubt = trusted(world.sources(5))

    def verdict(features, _):
        shift = DomainShiftDetector(doubt)
        for part in features.split(7):
            shift.add(part, head(part))
        return round(float(doubt.is_unsure(features, head(features)).float().mean()), 1), shift.has_shifted

    assert verdict(*world.images(0)) == verdict(*world.images(1, classes=[2])) == (0, False)
    assert verdict(*world.images(3)) == (0, True)
    assert verdict(*world.images(0, classes=range(CLASSES, 10)))[0] == 1


def test_features_that_say_nothing_have_failed():
    assert is_near_chance(fit_ensemble(World(0, noise=3).sources(5), None).trial)
    assert not is_near_chance(fit_ensemble(World(0).sources(5), None).trial)


def test_a_left_out_source_is_scored_by_a_probe_without_it():
    sources = World(0, noise=0.4).sources(8)
    labeled = sources[sources.is_labeled]
    inside, outside = labeled[labeled.domains != 1], labeled[labeled.domains == 1]
    expected = LogisticRegression(C=10).fit(inside.features, inside.labels).score(outside.features, outside.labels)
    found = accuracy_by_domain(fit_ensemble(sources, None).trial, list("abc"))["b"]
    assert (found.labels, found.probe_accuracy) == (40, pytest.approx(100 * expected))


def test_suggestions_are_unlabeled_and_spread_over_domains_and_classes():
    world = World(0, noise=0.1)
    sources = world.sources(1)
    rows = select_for_labeling(sources, trusted(sources)[0](sources.features), 15)
    assert not sources.is_labeled[rows].any() and sources.domains[rows].tolist() == [0, 1, 2] * 5
    assert len(set(zip(sources.domains[rows].tolist(), world.truth[rows].tolist(), strict=True))) >= 13
    assert len(set(select_for_labeling(sources, torch.zeros(600, CLASSES), 10**6))) == 585


def test_planted_labels_come_first_with_their_true_class():
    world = World(0, noise=0.15)
    sources, planted = world.sources(40), list(range(0, 600, 21))
    sources.labels[planted] = (sources.labels[planted] + 1) % CLASSES
    found = find_label_errors(sources)[: len(planted)]
    assert sorted((each.row, each.guess) for each in found) == [(row, world.truth[row]) for row in planted]


def test_a_sample_keeps_rare_classes_whole():
    labels = torch.tensor([0] * 500 + [1] * 3 + [-1] * 100)
    sources = FeatureSet(torch.zeros(603, 1), labels, torch.zeros(603).long(), 2)
    assert (labels[sources.sample(20, 7)] + 1).bincount().tolist() == [7, 17, 3]
