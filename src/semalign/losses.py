"""The losses of the SemAlign paper, each as a pure function. Equation and section numbers are that paper's.

Inputs have one row for each image. A `Batch` has the axes (groups, images), with a group for each source domain, so
flatten those first. Every loss is a scalar, and is computed in at least fp32.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

_EPS = 1e-10


def masked_cross_entropy(logits: Tensor, targets: Tensor, mask: Tensor) -> Tensor:
    """Return the cross-entropy of the images that the mask keeps, averaged over all images (L_u, eq. 2).

    Args:
        logits: The predictions, (images, classes).
        targets: Class indices, (images,), or probabilities, (images, classes).
        mask: Which images count, (images,), boolean or 0/1.

    Returns:
        A scalar. The divisor is the number of images, however many the mask keeps.
    """
    return (F.cross_entropy(_at_least_fp32(logits), targets, reduction="none") * mask).mean()


def orthogonality(prototypes: Tensor) -> Tensor:
    """Return the loss that keeps the class prototypes orthogonal to each other (L_orth, eq. 4).

    Args:
        prototypes: One unit vector for each class, (classes, width).

    Returns:
        A scalar: the squared distance of their Gram matrix from the identity, divided by classes² - classes.
    """
    prototypes = _at_least_fp32(prototypes)
    classes = len(prototypes)
    identity = torch.eye(classes, device=prototypes.device)
    return (prototypes @ prototypes.T - identity).square().sum() / (classes**2 - classes)


def semantic_alignment(similarity: Tensor, pseudo_labels: Tensor, mask: Tensor, temperature: float) -> Tensor:
    """Return the cross-entropy that aligns each image's feature with its pseudo-label's prototype (L_SA, eq. 6).

    Args:
        similarity: The cosine similarity of each feature to each class prototype, (images, classes).
        pseudo_labels: Class indices, (images,), or probabilities, (images, classes).
        mask: Which images count, (images,), boolean or 0/1.
        temperature: The similarities are divided by this to give logits.

    Returns:
        A scalar, averaged over all images. An image that the mask drops counts as zero.
    """
    return masked_cross_entropy(_at_least_fp32(similarity) / temperature, pseudo_labels, mask)


def contrast(similarity: Tensor, pseudo_labels: Tensor, mask: Tensor) -> Tensor:
    """Return the loss that pulls a feature to its pseudo-label's prototype and away from the others (L_con, eq. 7).

    Args:
        similarity: The cosine similarity of each feature to each class prototype, (images, classes).
        pseudo_labels: Class indices, (images,).
        mask: Which images count, (images,), boolean or 0/1.

    Returns:
        A scalar: 1 - the similarity to the own prototype + the mean similarity to the others, averaged over all images.
        An image that the mask drops counts as zero.
    """
    similarity = _at_least_fp32(similarity)
    own = similarity.gather(1, pseudo_labels[:, None]).squeeze(1)
    others = (similarity.sum(1) - own) / (similarity.shape[1] - 1)
    return ((1 - own + others) * mask).mean()


def adaptive_k(weak_logits: Tensor, strong_logits: Tensor) -> Tensor:
    """Return FullMatch's k: the smallest k, at least 2, for which every pseudo-label is in its strong view's top k.

    Args:
        weak_logits: The logits of the weak views, (images, classes). Their argmax is the pseudo-label.
        strong_logits: The logits of the same images' strong views, (images, classes).

    Returns:
        An integer scalar. It stays a tensor, so that the step does not wait for the GPU.
    """
    return _ranks(strong_logits).gather(1, weak_logits.argmax(1, keepdim=True)).max().clamp(min=2)


def entropy_meaning(weak_logits: Tensor, strong_logits: Tensor, k: Tensor | int, threshold: float) -> Tensor:
    """Return FullMatch's entropy meaning loss (L_EML, section 3.4).

    On confident images, it pushes the strong view towards equal probabilities for the classes that the weak view ranks
    2 to k, so that none of them competes with the pseudo-label.

    Args:
        weak_logits: The logits of the weak views, (images, classes).
        strong_logits: The logits of the same images' strong views, (images, classes).
        k: The last rank that counts, as `adaptive_k` gives it.
        threshold: An image is confident if its weak view's top probability is at least this. A class is ignored if its
            probability in the strong view is above the square of this.

    Returns:
        A scalar, averaged over the (image, class) pairs that count. It is zero if none does.
    """
    p = _at_least_fp32(strong_logits).softmax(1)
    ranks = _ranks(weak_logits)
    competitors = (ranks >= 2) & (ranks <= k)
    confident = _at_least_fp32(weak_logits).softmax(1).amax(1, keepdim=True) >= threshold
    counted = competitors & confident & (p <= threshold**2)
    # As in FullMatch's code, gradients flow through the target too.
    target = ((p * competitors).sum(1, keepdim=True) + 1e-7) / (k - 1)
    binary_cross_entropy = -target * (p + _EPS).log() - (1 - target) * (1 - p + _EPS).log()
    return (binary_cross_entropy * counted).sum() / (counted.sum().to(p.dtype) + _EPS)


def adaptive_negative(weak_logits: Tensor, strong_logits: Tensor, k: Tensor | int, threshold: float) -> Tensor:
    """Return FullMatch's adaptive negative learning loss (L_ANL, section 3.4).

    On all images, confident or not, it pushes the strong view's probability towards 0 for the classes that the weak
    view ranks past k.

    Args:
        weak_logits: The logits of the weak views, (images, classes).
        strong_logits: The logits of the same images' strong views, (images, classes).
        k: The number of top classes that are left alone, as `adaptive_k` gives it.
        threshold: The pseudo-labels' confidence threshold. A class is ignored if its probability in the strong view is
            above the square of this.

    Returns:
        A scalar, summed over classes and averaged over images.
    """
    p = _at_least_fp32(strong_logits).softmax(1)
    counted = (_ranks(weak_logits) > k) & (p <= threshold**2)
    return (-(1 - p + _EPS).log() * counted).sum(1).mean()


def _at_least_fp32(values: Tensor) -> Tensor:
    """Convert half precision to fp32, because in half precision 1 - p rounds to 0 long before p is 1."""
    return values.to(torch.promote_types(values.dtype, torch.float32))


def _ranks(logits: Tensor) -> Tensor:
    """Return each class's rank in its row, from 1 for the largest logit. Ties go to the first class, as in argmax."""
    return logits.argsort(dim=1, descending=True, stable=True).argsort(dim=1) + 1
