"""The mathematics of a fit, on synthetic features whose classes and domains are known."""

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
    """A feature is the sum of a class, a domain and noise. The sources leave some classes and one domain unseen."""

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
        features, labels = self.images(3, 200)
        return 100 * float((head(features).argmax(1) == labels).float().mean())


def probe_of(sources):
    labeled = sources[sources.is_labeled]
    return linear_probe_head(labeled.features, labeled.labels, CLASSES)


def calibrated(sources, text=None):
    ensemble = fit_ensemble(sources, text)
    return calibrate(ensemble, sources, calibration_scale(ensemble))


@pytest.mark.parametrize("classes", [[0, 1, 2, 3, 4], [1, 3]])
def test_the_linear_probe_matches_scikit_learn(classes):
    features, labels = World(0).images(0, 3, classes)
    theirs = LogisticRegression(C=10).fit(features, labels).predict_proba(features)
    np.testing.assert_allclose(
        linear_probe_head(features, labels, CLASSES)(features)[:, classes].softmax(1), theirs, atol=1e-4
    )


def test_lda_matches_scikit_learn_at_the_same_shrinkage():
    features, labels = World(0).images(0)
    extra = 0.1 + 0.8 * WIDTH / len(labels)
    theirs = LinearDiscriminantAnalysis("lsqr", shrinkage=extra / (1 + extra)).fit(features.double(), labels)
    ours = lda_head(features, F.one_hot(labels).float())(features) * (1 + extra)
    np.testing.assert_allclose(ours.softmax(1), theirs.predict_proba(features.double()), atol=2e-3)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.slow
def test_label_propagation_beats_the_probe_and_only_correct_class_names_get_weight(seed):
    world = World(seed)
    sources = world.sources(1)
    nameless, named, misnamed = (fit_ensemble(sources, text) for text in (None, world.text, world.text.roll(1, 0)))
    assert world.accuracy(probe_of(sources)) + 10 < world.accuracy(nameless.head) < world.accuracy(named.head) + 1
    assert named.weights["names"] > 0.3 and "names" not in misnamed.weights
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


def test_zero_shot_works_without_labels_and_covers_a_class_that_has_none():
    world = World(0)
    assert world.accuracy(fit_ensemble(world.sources(0), world.text).head) > 95
    sources = world.sources(3)
    sources.labels[sources.labels == 4] = -1
    assert world.accuracy(fit_ensemble(sources, world.text).head) > 95
    head, _ = calibrated(sources)
    assert 4 not in head(sources.features).argmax(1) and 70 < world.accuracy(head) <= 80


@pytest.mark.parametrize(("labels", "domains", "each"), [(1, 1, 1), (1, 1, 9), (2, 1, 2), (1, 9, 1), (0, 1, 1)])
def test_the_smallest_sources_give_a_finite_model_that_knows_its_labels(labels, domains, each):
    world = World(0, noise=0.05)
    world.domains = world.domains.repeat(3, 1)
    sources = world.sources(labels, domains, each)
    head, detector = calibrated(sources, None if labels else world.text)
    assert torch.equal(head(sources.features).argmax(1), world.truth)
    assert not detector.is_unsure(sources.features, head(sources.features)).any()


def test_temperature_scaling_finds_the_maximum_likelihood_scale():
    rng = torch.Generator().manual_seed(0)
    logits = torch.randn(4000, 4, generator=rng)
    labels = (2.5 * logits).softmax(1).multinomial(1, generator=rng)[:, 0]
    best = minimize_scalar(lambda scale: float(F.cross_entropy(scale * logits, labels)), bounds=(0, 9)).x
    assert fit_logit_scale(logits, labels) == pytest.approx(best, rel=0.04)


def test_calibration_holds_in_a_new_domain():
    world = World(0, noise=0.4)
    head, _ = calibrated(world.sources(20))
    confidence = 100 * float(head(world.images(3, 200)[0]).softmax(1).amax(1).mean())
    # It is slightly underconfident, because the cross-validated heads had one source fewer.
    assert confidence - 2 < world.accuracy(head) < confidence + 8 < 95


def test_an_unseen_class_is_ood_and_an_unseen_domain_is_only_a_shift():
    world = World(0, noise=0.1)
    head, detector = calibrated(world.sources(5))

    def verdict(features, _):
        shift = DomainShiftDetector(detector)
        for part in features.split(7):
            shift.add(part, head(part))
        return round(float(detector.is_unsure(features, head(features)).float().mean()), 1), shift.has_shifted

    assert verdict(*world.images(0)) == verdict(*world.images(1, classes=[2])) == (0, False)
    assert verdict(*world.images(3)) == (0, True)
    assert verdict(*world.images(0, classes=range(CLASSES, 10)))[0] == 1


def test_uninformative_features_are_near_chance():
    assert is_near_chance(fit_ensemble(World(0, noise=3).sources(5), None).cross_validation)
    assert not is_near_chance(fit_ensemble(World(0).sources(5), None).cross_validation)


def test_leave_one_domain_out_scores_each_source_with_a_probe_fitted_without_it():
    sources = World(0, noise=0.4).sources(8)
    labeled = sources[sources.is_labeled]
    inside, outside = labeled[labeled.domains != 1], labeled[labeled.domains == 1]
    expected = LogisticRegression(C=10).fit(inside.features, inside.labels).score(outside.features, outside.labels)
    found = accuracy_by_domain(fit_ensemble(sources, None).cross_validation, list("abc"))["b"]
    assert (found.labels, found.probe_accuracy) == (40, pytest.approx(100 * expected))


def test_active_learning_picks_unlabeled_images_spread_over_domains_and_classes():
    world = World(0, noise=0.1)
    sources = world.sources(1)
    rows = select_for_labeling(sources, calibrated(sources)[0](sources.features), 15)
    assert not sources.is_labeled[rows].any() and sources.domains[rows].tolist() == [0, 1, 2] * 5
    assert len(set(zip(sources.domains[rows].tolist(), world.truth[rows].tolist(), strict=True))) >= 13
    assert len(set(select_for_labeling(sources, torch.zeros(600, CLASSES), 10**6))) == 585


def test_injected_label_errors_come_first_with_their_true_class():
    world = World(0, noise=0.15)
    sources, injected = world.sources(40), list(range(0, 600, 21))
    sources.labels[injected] = (sources.labels[injected] + 1) % CLASSES
    found = find_label_errors(sources)[: len(injected)]
    assert sorted((each.row, each.prediction) for each in found) == [(row, world.truth[row]) for row in injected]


def test_a_balanced_sample_keeps_rare_classes_whole():
    labels = torch.tensor([0] * 500 + [1] * 3 + [-1] * 100)
    sources = FeatureSet(torch.zeros(603, 1), labels, torch.zeros(603).long(), 2)
    assert (labels[sources.balanced_sample(20, 7)] + 1).bincount().tolist() == [7, 17, 3]
