"""AdaIN style transfer (Huang and Belongie, 2017), laid out to load naoto0804/pytorch-AdaIN's weights."""

from pathlib import Path

import torch
from torch import Tensor, nn

from semalign.errors import SemAlignError
from semalign.models.pretrained.weights import read_tensors
from semalign.utils.fingerprints import locate

_STRENGTH = 0.5
_ENCODER = (64, 64, "pool", 128, 128, "pool", 256, 256, 256, 256, "pool", 512)  # VGG-19 to relu4_1
_DECODER = (256, "up", 256, 256, 256, 128, "up", 128, 64, "up", 64, 3)


def _layers(channels: int, plan: tuple[int | str, ...]) -> list[nn.Module]:
    layers: list[nn.Module] = []
    for step in plan:
        if isinstance(step, int):
            layers += [nn.ReflectionPad2d(1), nn.Conv2d(channels, step, 3), nn.ReLU(inplace=True)]
            channels = step
        else:
            layers.append(nn.MaxPool2d(2, ceil_mode=True) if step == "pool" else nn.Upsample(scale_factor=2))
    return layers


def _moments(maps: Tensor) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(maps, dim=(2, 3), keepdim=True)
    return mean, (variance + 1e-5).sqrt()


class AdaIN(nn.Module):
    """Frozen. Pixels are on the scale 0 to 255, and the output is not clipped to it."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.Sequential(nn.Conv2d(3, 3, 1), *_layers(3, _ENCODER))
        self.decoder = nn.Sequential(*_layers(512, _DECODER)[:-1])
        self.requires_grad_(False).to(memory_format=torch.channels_last)

    def load(self, encoder_file: str, decoder_file: str, root: str) -> None:
        for network, name in [(self.encoder, encoder_file), (self.decoder, decoder_file)]:
            path = Path(locate(name, root))
            if not path.is_file():
                raise SemAlignError(
                    f"AdaIN's weights {name} are missing. Run `semalign download adain --root ROOT`, "
                    "or train without style: TRAINER.STYLEMATCH.APPLY_STY False."
                )
            tensors = read_tensors(path)
            try:
                network.load_state_dict({key: tensors[key] for key in network.state_dict()})  # VGG's file goes deeper
            except (KeyError, RuntimeError):
                raise SemAlignError(
                    f"{path} is not that network of AdaIN. Check ADAIN_VGG and ADAIN_DECODER."
                ) from None

    def encode(self, pixels: Tensor) -> Tensor:
        return self.encoder(pixels.to(next(self.parameters()).dtype) / 255)

    def decode(self, content: Tensor, style: Tensor) -> Tensor:
        """Pixels from two encodings: the content, moved half way to the style's channel statistics."""
        (content_mean, content_std), (style_mean, style_std) = _moments(content), _moments(style)
        restyled = style_std * (content - content_mean) / content_std + style_mean
        return 255 * self.decoder(content.lerp(restyled, _STRENGTH))
