"""The paper's losses, one pure function each. A mask is boolean or 0/1; every result is a scalar."""

import torch
from torch import Tensor
from torch.nn import functional as F

_EPS = 1e-10


def _widened(values: Tensor) -> Tensor:
    # In half precision 1 - p rounds to 0 long before p is 1.
    return values.to(torch.promote_types(values.dtype, torch.float32))


def masked_cross_entropy(logits: Tensor, targets: Tensor, mask: Tensor) -> Tensor:
    """L_u, eq. 2. The divisor is the number of images, however many the mask keeps."""
    return (F.cross_entropy(_widened(logits), targets, reduction="none") * mask).mean()


def orthogonality(prototypes: Tensor) -> Tensor:
    """L_orth, eq. 4, for prototypes of shape (classes, width)."""
    prototypes = _widened(prototypes)
    classes = len(prototypes)
    identity = torch.eye(classes, device=prototypes.device)
    return (prototypes @ prototypes.T - identity).square().sum() / (classes**2 - classes)


def semantic_alignment(similarity: Tensor, pseudo_labels: Tensor, mask: Tensor, temperature: float) -> Tensor:
    """L_SA, eq. 6. The pseudo-labels are class numbers, or rows of probabilities."""
    return masked_cross_entropy(_widened(similarity) / temperature, pseudo_labels, mask)


def contrast(similarity: Tensor, pseudo_labels: Tensor, mask: Tensor) -> Tensor:
    """L_con, eq. 7: towards the pseudo-label's prototype, away from the mean of the others."""
    similarity = _widened(similarity)
    own = similarity.gather(1, pseudo_labels[:, None]).squeeze(1)
    others = (similarity.sum(1) - own) / (similarity.shape[1] - 1)
    return ((1 - own + others) * mask).mean()


def _ranks(logits: Tensor) -> Tensor:
    """Each class's place in its row, from 1 for the largest. Ties go to the first, as in argmax."""
    return logits.argsort(dim=1, descending=True, stable=True).argsort(dim=1) + 1


def adaptive_k(weak_logits: Tensor, strong_logits: Tensor) -> Tensor:
    """FullMatch's k: the smallest, from 2, with every pseudo-label in its strong view's top k."""
    return _ranks(strong_logits).gather(1, weak_logits.argmax(1, keepdim=True)).max().clamp(min=2)


def entropy_meaning(weak_logits: Tensor, strong_logits: Tensor, k: Tensor | int, threshold: float) -> Tensor:
    """L_EML, section 3.4: on confident images, level the classes that the weak view ranks 2 to k."""
    p = _widened(strong_logits).softmax(1)
    ranks = _ranks(weak_logits)
    competitors = (ranks >= 2) & (ranks <= k)
    confident = _widened(weak_logits).softmax(1).amax(1, keepdim=True) >= threshold
    counted = competitors & confident & (p <= threshold**2)
    # As in FullMatch's code, gradients flow through the level too.
    level = ((p * competitors).sum(1, keepdim=True) + 1e-7) / (k - 1)
    binary_entropy = -level * (p + _EPS).log() - (1 - level) * (1 - p + _EPS).log()
    return (binary_entropy * counted).sum() / (counted.sum().to(p.dtype) + _EPS)


def adaptive_negative(weak_logits: Tensor, strong_logits: Tensor, k: Tensor | int, threshold: float) -> Tensor:
    """L_ANL, section 3.4: on all images, push towards 0 the classes that the weak view ranks past k."""
    p = _widened(strong_logits).softmax(1)
    counted = (_ranks(weak_logits) > k) & (p <= threshold**2)
    return (-(1 - p + _EPS).log() * counted).sum(1).mean()
