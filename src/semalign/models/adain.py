"""AdaIN style transfer (Huang and Belongie, 2017), laid out to load naoto0804/pytorch-AdaIN's weights."""

from pathlib import Path

import torch
from torch import Tensor, nn

from semalign.errors import SemAlignError
from semalign.models.pretrained.weights import read_tensors
from semalign.utils.fingerprints import locate

_STRENGTH = 0.5  # 0 keeps the content's style, and 1 replaces it
_ENCODER = (64, 64, "pool", 128, 128, "pool", 256, 256, 256, 256, "pool", 512)  # VGG-19 to relu4_1
_DECODER = (256, "up", 256, 256, 256, 128, "up", 128, 64, "up", 64, 3)


class AdaIN(nn.Module):
    """A frozen style transfer network. Pixels are on the scale 0 to 255, and the output is not clipped to it."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.Sequential(nn.Conv2d(3, 3, 1), *_layers(3, _ENCODER))
        self.decoder = nn.Sequential(*_layers(512, _DECODER)[:-1])
        self.requires_grad_(False).to(memory_format=torch.channels_last)

    def load(self, encoder_file: str, decoder_file: str, root: str) -> None:
        """Load the pretrained weights from two files, each of which may also lie under the folder `root`.

        Raises:
            SemAlignError: A file is missing or damaged, or holds another network.
        """
        for role, network, name in [
            ("VGG encoder", self.encoder, encoder_file),
            ("decoder", self.decoder, decoder_file),
        ]:
            path = Path(locate(name, root))
            if not path.is_file():
                raise SemAlignError(
                    f"AdaIN's weights {name} are missing. Run `semalign download adain --root ROOT`, "
                    "or train without the style view: TRAINER.STYLEMATCH.APPLY_STY False."
                )
            tensors = read_tensors(path)
            try:
                # The VGG file has more layers than the encoder uses.
                network.load_state_dict({key: tensors[key] for key in network.state_dict()})
            except (KeyError, RuntimeError):
                raise SemAlignError(
                    f"{path} does not hold the weights of AdaIN's {role}. Check ADAIN_VGG and ADAIN_DECODER."
                ) from None

    def encode(self, pixels: Tensor) -> Tensor:
        """Encode pixels, (images, 3, height, width), as VGG feature maps, (images, 512, height / 8, width / 8)."""
        return self.encoder(pixels.to(next(self.parameters()).dtype) / 255)

    def decode(self, content: Tensor, style: Tensor) -> Tensor:
        """Decode the content, with its channel statistics moved half way to those of the style.

        Args:
            content: The encoded images to restyle, from `encode`.
            style: The encoded images whose style they take, one for each.

        Returns:
            Float pixels, (images, 3, height, width), with each side rounded up to a multiple of 8.
        """
        (content_mean, content_std), (style_mean, style_std) = _mean_and_std(content), _mean_and_std(style)
        restyled = style_std * (content - content_mean) / content_std + style_mean
        return 255 * self.decoder(content.lerp(restyled, _STRENGTH))


def _layers(channels: int, plan: tuple[int | str, ...]) -> list[nn.Module]:
    """Build a stack of layers. In `plan`, a number is a 3 x 3 convolution with that many output channels."""
    layers: list[nn.Module] = []
    for step in plan:
        if isinstance(step, int):
            layers += [nn.ReflectionPad2d(1), nn.Conv2d(channels, step, 3), nn.ReLU(inplace=True)]
            channels = step
        else:
            layers.append(nn.MaxPool2d(2, ceil_mode=True) if step == "pool" else nn.Upsample(scale_factor=2))
    return layers


def _mean_and_std(maps: Tensor) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(maps, dim=(2, 3), keepdim=True)
    return mean, (variance + 1e-5).sqrt()
