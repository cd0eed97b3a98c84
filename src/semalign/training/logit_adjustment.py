"""Room for rare classes.

A network learns the few images of a rare class by heart, and new ones then fall on a common class's side of the border.
Drawing the classes equally does not prevent that. So each border is moved: a class of n labels gets a margin in
proportion to 1 / sqrt(n), as the error of its mean is. Only labeled training images are used.
"""

import random
from collections import Counter

import torch
from torch import Tensor

from semalign.data.dataset import Item
from semalign.data.loading.store import ImageStore
from semalign.evaluation.metrics import score_images
from semalign.models.classifier import Classifier

_MOST_OF_A_CLASS = 64


def logit_adjustments(classifier: Classifier, store: ImageStore, labeled: list[Item], batch_size: int) -> Tensor:
    """What to add to each class's logit."""
    seen: Counter[int] = Counter()
    sample = []
    for item in random.Random(0).sample(labeled, len(labeled)):
        seen[item.label] += 1
        if seen[item.label] <= _MOST_OF_A_CLASS:
            sample.append(item)
    scores, present = score_images(classifier, store, sample, batch_size), sorted(seen)
    mean_logits = torch.stack([scores.logits[scores.labels == label].mean(0)[present] for label in present])
    offsets = torch.zeros(len(classifier.class_names))
    offsets[present] = adjustments_from_mean_logits(mean_logits, torch.tensor([seen[label] for label in present]))
    return offsets


def adjustments_from_mean_logits(mean_logits: Tensor, counts: Tensor) -> Tensor:
    """The least-squares fit to every pair's border. Row c of `mean_logits` is the mean over the images of class c."""
    margins = mean_logits.diagonal()[:, None] - mean_logits  # of class c, against class d
    gaps, needs = margins + margins.T, counts.rsqrt()
    wanted = gaps * needs[:, None] / (needs[:, None] + needs)
    return torch.where(gaps > 0, wanted - margins, 0).mean(1)
