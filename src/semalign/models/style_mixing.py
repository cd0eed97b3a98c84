"""MixStyle (Zhou et al., 2021) across passes, so that each domain can keep its own BatchNorm batch."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

import torch
from torch import Tensor, nn
from torch.distributions import Beta

from semalign.errors import SemAlignError
from semalign.models.backbone import Backbone

_STRIDES = (4, 8)  # style lives in the early stages: a ResNet's layer1 and layer2
_OWN_SHARE = Beta(0.1, 0.1)


def style_of(maps: Tensor) -> Tensor:
    """(images, 2, channels, 1, 1): each channel's mean and standard deviation, without gradients."""
    maps = maps.detach().float()
    mean = maps.mean((2, 3), keepdim=True)
    variance = (maps - mean).square().mean((2, 3), keepdim=True)
    return torch.stack([mean, (variance + 1e-6).sqrt()], dim=1)


def mix_style(maps: Tensor, donors: Tensor, own_share: Tensor) -> Tensor:
    own = style_of(maps)
    mixed = donors.lerp(own, own_share.view(-1, 1, 1, 1, 1))
    scale = mixed[:, 1] / own[:, 1]
    return torch.addcmul((mixed[:, 0] - scale * own[:, 0]).to(maps), maps, scale.to(maps))


class StyleMixer:
    """Passes under `lending` record their images' styles, and passes under `borrowing` take on random ones."""

    def __init__(self, backbone: Backbone) -> None:
        stages = getattr(backbone.network, "feature_info", [])
        self._stages = [backbone.network.get_submodule(s["module"]) for s in stages if s["reduction"] in _STRIDES]
        if not self._stages:
            raise SemAlignError(f"MIX_STYLE needs early convolutional stages, and {backbone.spec.name} has none.")
        self._styles: dict[nn.Module, list[Tensor]] = defaultdict(list)

    def lending(self) -> AbstractContextManager[None]:
        self._styles.clear()
        return self._hooked(lambda stage, _, maps: self._styles[stage].append(style_of(maps)))

    def borrowing(self) -> AbstractContextManager[None]:
        return self._hooked(self._borrow)

    def _borrow(self, stage: nn.Module, _: object, maps: Tensor) -> Tensor:
        styles = torch.cat(self._styles[stage])
        donors = styles[torch.randint(len(styles), (len(maps),))]
        return mix_style(maps, donors, _OWN_SHARE.sample((len(maps),)).to(styles))

    @contextmanager
    def _hooked(self, hook: Callable[[nn.Module, object, Tensor], Tensor | None]) -> Iterator[None]:
        with ExitStack() as stack:
            for stage in self._stages:
                stack.enter_context(stage.register_forward_hook(hook))
            yield
