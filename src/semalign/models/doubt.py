"""When a fitted model is guessing, and when its images are not like those that it was fitted on."""

from torch import Tensor, nn
from torch.nn import functional as F

_LEAST_PROBABILITY = 0.5


class Doubt(nn.Module):
    """It takes the backbone's features and the model's logits. `fitting.trust` sets its limits."""

    centre: Tensor  # of the sources' unit features
    prototypes: Tensor  # (any, width): the directions from there to each class, and to each class in each source
    basis: Tensor  # (any, width): the directions in which the sources vary most
    least_logit: Tensor
    least_cosine: Tensor
    usual_remainder: Tensor  # its squared length

    def __init__(self, **tensors: Tensor) -> None:
        super().__init__()
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor)

    def cosines(self, features: Tensor) -> Tensor:
        """With the nearest prototype."""
        return (F.normalize(self._centred(features), dim=1) @ self.prototypes.T).amax(1)

    def remainders(self, features: Tensor) -> Tensor:
        """What the basis does not span."""
        centred = self._centred(features)
        return centred - centred @ self.basis.T @ self.basis

    def is_of_no_class(self, features: Tensor, logits: Tensor) -> Tensor:
        return (logits.to(self.centre).amax(1) < self.least_logit) | (self.cosines(features) < self.least_cosine)

    def is_unsure(self, features: Tensor, logits: Tensor) -> Tensor:
        is_probably_wrong = logits.to(self.centre).softmax(1).amax(1) < _LEAST_PROBABILITY
        return self.is_of_no_class(features, logits) | is_probably_wrong

    def _centred(self, features: Tensor) -> Tensor:
        return F.normalize(features.to(self.centre), dim=1) - self.centre
