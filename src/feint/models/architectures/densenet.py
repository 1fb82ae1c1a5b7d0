"""DenseNet-121 (Huang et al. 2017) with a bare 3x3 stem."""

from collections import OrderedDict

import torch
from torch import Tensor, nn

from feint.models.architectures.layers import conv, conv_norm, head

_GROWTH = 32


def _activate(width: int) -> nn.Sequential:
    return nn.Sequential(nn.BatchNorm2d(width), nn.ReLU(inplace=True))


class Layer(nn.Module):
    def __init__(self, inputs: int) -> None:
        super().__init__()
        self.grow = nn.Sequential(
            _activate(inputs), conv_norm(inputs, 4 * _GROWTH, 1), conv(4 * _GROWTH, _GROWTH, 3)
        )

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([self.grow(x), x], 1)


class DenseNet121(nn.Sequential):
    def __init__(self, classes: int, channels: int = 3) -> None:
        width = 2 * _GROWTH
        layers: OrderedDict[str, nn.Module] = OrderedDict(stem=conv(channels, width, 3))
        for stage, depth in enumerate((6, 12, 24, 16), 1):
            if stage > 1:
                layers[f"transition{stage - 1}"] = nn.Sequential(
                    _activate(width), conv(width, width // 2, 1), nn.AvgPool2d(2)
                )
                width //= 2
            grown = (Layer(width + _GROWTH * index) for index in range(depth))
            layers[f"block{stage}"] = nn.Sequential(*grown)
            width += _GROWTH * depth
        layers["activation"] = _activate(width)
        super().__init__(layers | head(width, classes))
