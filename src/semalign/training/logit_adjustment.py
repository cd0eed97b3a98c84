"""Post-hoc logit adjustment for class imbalance.

A network memorises the few images of a rare class, and new images of that class then fall on a common class's side of
the decision boundary. Class-balanced sampling does not prevent that. So after training, each boundary is moved: a
class with n labels gets a margin in proportion to 1 / sqrt(n), like the standard error of its mean. Only labeled
training images are used.
"""

import random
from collections import Counter

import torch
from torch import Tensor

from semalign.data.dataset import Item
from semalign.data.loading.store import ImageStore
from semalign.evaluation.metrics import score_images
from semalign.models.classifier import Classifier

_MAX_IMAGES_PER_CLASS = 64  # from which a class's mean logits are estimated


def logit_adjustments(classifier: Classifier, store: ImageStore, labeled: list[Item], batch_size: int) -> Tensor:
    """Return the offset to add to each class's logit, (classes,), on the CPU. It is 0 for a class without labels.

    Args:
        classifier: The trained model.
        store: The decoded training images.
        labeled: All the labeled training images. Each class is counted in full, but only a sample of it is scored.
        batch_size: The number of images in a forward pass.
    """
    class_sizes: Counter[int] = Counter()
    sample = []
    for item in random.Random(0).sample(labeled, len(labeled)):
        class_sizes[item.label] += 1
        if class_sizes[item.label] <= _MAX_IMAGES_PER_CLASS:
            sample.append(item)
    scores = score_images(classifier, store, sample, batch_size)
    present = sorted(class_sizes)
    mean_logits = torch.stack([scores.logits[scores.labels == label].mean(0)[present] for label in present])
    counts = torch.tensor([class_sizes[label] for label in present])
    offsets = torch.zeros(len(classifier.class_names))
    offsets[present] = adjustments_from_mean_logits(mean_logits, counts)
    return offsets


def adjustments_from_mean_logits(mean_logits: Tensor, counts: Tensor) -> Tensor:
    """Return the offsets, (classes,), that best place the boundary between every pair of classes, by least squares.

    Args:
        mean_logits: (classes, classes). Row c is the mean of the logits over the images of class c.
        counts: The number of labels of each class, (classes,).
    """
    margins = mean_logits.diagonal()[:, None] - mean_logits  # [c, d] is the margin of class c against class d
    gaps = margins + margins.T  # An offset moves a boundary within this gap, but cannot widen it.
    weights = counts.rsqrt()
    target_margins = gaps * weights[:, None] / (weights[:, None] + weights)
    return torch.where(gaps > 0, target_margins - margins, 0).mean(1)
