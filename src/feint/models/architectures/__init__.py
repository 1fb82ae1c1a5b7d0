"""The FB-PGD paper's networks in their 32x32 forms, and any timm network."""

import re

from torch import Tensor, nn

from feint.errors import FeintError, one_line
from feint.models.architectures.densenet import DenseNet121
from feint.models.architectures.mobilenet import MobileNetV2
from feint.models.architectures.resnet import ResNet18
from feint.models.architectures.wrn import WideResNet, from_deepmind_layout

_FIXED = {"resnet18": ResNet18, "mobilenetv2": MobileNetV2, "densenet121": DenseNet121}


def build(name: str, classes: int, channels: int = 3) -> nn.Module:
    """An untrained ``wrn-D-K``, ``resnet18``, ``mobilenetv2``, ``densenet121`` or ``timm/…``."""
    if name in _FIXED:
        return _FIXED[name](classes, channels)
    if name.startswith("timm/"):
        import timm

        try:
            return timm.create_model(name[5:], num_classes=classes, in_chans=channels)
        except RuntimeError as error:
            raise FeintError(f"timm cannot build {name}: {one_line(error)}.") from None
    return WideResNet(*_depth_and_width(name), classes, channels)


def deepmind_wrn(
    name: str, classes: int, weights: dict[str, Tensor]
) -> tuple[dict[str, Tensor], nn.Module]:
    """The weights under our names, and the variant of WRN that they belong to."""
    return from_deepmind_layout(weights), WideResNet(
        *_depth_and_width(name), classes, deepmind=True
    )


def _depth_and_width(name: str) -> tuple[int, int]:
    match = re.fullmatch(r"wrn-(\d+)-([1-9]\d*)", name)
    if match is None:
        raise FeintError(
            f"Feint cannot build the architecture {name!r}; --arch takes wrn-D-K (such as "
            f"wrn-28-10), {', '.join(_FIXED)}, timm/NAME or file.py:function."
        )
    depth, width = map(int, match.groups())
    if depth < 10 or (depth - 4) % 6:
        raise FeintError(f"A WRN's depth must be 10, 16, 22, 28 and so on, not {depth}.")
    return depth, width
