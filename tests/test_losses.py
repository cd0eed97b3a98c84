import math

import pytest
import torch

from semalign import losses

WEAK = torch.tensor([[0.96, 0.02, 0.01, 0.006, 0.004], [0.1, 0.5, 0.3, 0.06, 0.04], [0.003, 0.012, 0.97, 0.01, 0.005]])
STRONG = torch.tensor([[0.7, 0.1, 0.1, 0.06, 0.04], [0.35, 0.2, 0.3, 0.1, 0.05], [0.02, 0.92, 0.03, 0.02, 0.01]])
SIMILARITY = torch.tensor([[0.5, 0.1, -0.3], [0.2, 0.4, 0.0], [0.9, 0.9, 0.9]])
LABELS = torch.tensor([0, 2, 1])


def test_fullmatchs_worked_example():
    k = losses.adaptive_k(WEAK.log(), STRONG.log())
    assert k == 3
    assert losses.adaptive_negative(WEAK.log(), STRONG.log(), k, 0.95) == pytest.approx(0.096535, abs=1e-6)
    assert losses.entropy_meaning(WEAK.log(), STRONG.log(), k, 0.95) == pytest.approx(0.833175, abs=1e-6)


def test_k_is_at_least_two_and_one_bad_image_makes_it_the_class_count():
    assert losses.adaptive_k(WEAK.log(), WEAK.log()) == 2
    assert losses.adaptive_k(WEAK.log(), -WEAK.log()) == 5
    assert losses.adaptive_negative(WEAK.log(), STRONG.log(), 5, 0.95) == 0


def test_orthogonality():
    assert losses.orthogonality(torch.eye(4)) == 0
    rows = torch.tensor([[1.0, 0], [0.6, 0.8], [0, 1]])
    assert losses.orthogonality(rows) == pytest.approx(2 * (0.6**2 + 0.8**2) / 6)


@pytest.mark.parametrize(
    "mask", [torch.tensor([True, True, False]), torch.tensor([1.0, 1, 0]), torch.tensor([1, 1, 0])]
)
def test_alignment_and_contrast_divide_by_all_images(mask):
    first = math.log(math.exp(1) + math.exp(0.2) + math.exp(-0.6)) - 1
    second = math.log(math.exp(0.4) + math.exp(0.8) + 1)
    assert losses.semantic_alignment(SIMILARITY, LABELS, mask, 0.5) == pytest.approx((first + second) / 3)
    assert losses.contrast(SIMILARITY, LABELS, mask) == pytest.approx(((1 - 0.5 - 0.1) + (1 - 0 + 0.3)) / 3)


def test_gradients_flow_through_the_target_of_the_entropy_meaning_loss():
    """A numerical derivative sees the target move, so it would disagree with a detached one."""
    strong = STRONG.double().log().requires_grad_()
    assert torch.autograd.gradcheck(lambda logits: losses.entropy_meaning(WEAK.log(), logits, 3, 0.95), strong)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("classes", [2, 3, 126])
def test_losses_and_gradients_are_finite(dtype, classes):
    generator = torch.Generator().manual_seed(classes)
    for scale in (0, 1e-6, 1, 30, 1e4, 1e30):
        for kept in (0, 0.5, 1):
            weak, strong = (scale * torch.randn(2, 9, classes, generator=generator)).to(dtype)
            strong = strong.clone().requires_grad_()
            labels, mask = weak.argmax(1), torch.rand(9, generator=generator) < kept
            k = losses.adaptive_k(weak, strong)
            for loss in [
                losses.masked_cross_entropy(strong, labels, mask),
                losses.semantic_alignment(strong.tanh(), labels, mask, 0.01),
                losses.contrast(strong.tanh(), labels, mask),
                losses.orthogonality(strong.tanh()),
                *(losses.entropy_meaning(weak, strong, each, 0.95) for each in (k, 2)),
                *(losses.adaptive_negative(weak, strong, each, 0.95) for each in (k, 2)),
            ]:
                assert loss.shape == ()
                assert loss.isfinite()
                assert torch.autograd.grad(loss, strong)[0].isfinite().all()
