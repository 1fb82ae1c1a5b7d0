"""MobileNetV2 (Sandler et al. 2018) with the strides used for 32x32 images."""

from collections import OrderedDict

from torch import Tensor, nn

from feint.models.architectures.layers import conv_norm, head

# expansion, width, repeats, first stride
_STAGES = (
    (1, 16, 1, 1),
    (6, 24, 2, 1),
    (6, 32, 3, 2),
    (6, 64, 4, 2),
    (6, 96, 3, 1),
    (6, 160, 3, 2),
    (6, 320, 1, 1),
)


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, expansion: int, stride: int) -> None:
        super().__init__()
        hidden = inputs * expansion
        self.expand = conv_norm(inputs, hidden, 1)
        self.depthwise = conv_norm(hidden, hidden, 3, stride, groups=hidden)
        self.project = conv_norm(hidden, outputs, 1, relu=False)
        self.shortcut: nn.Module | None = None
        if stride == 1:
            same = inputs == outputs
            self.shortcut = nn.Identity() if same else conv_norm(inputs, outputs, 1, relu=False)

    def forward(self, x: Tensor) -> Tensor:
        out = self.project(self.depthwise(self.expand(x)))
        return out if self.shortcut is None else out + self.shortcut(x)


class MobileNetV2(nn.Sequential):
    def __init__(self, classes: int, channels: int = 3) -> None:
        layers: OrderedDict[str, nn.Module] = OrderedDict(stem=conv_norm(channels, 32, 3))
        inputs = 32
        for stage, (expansion, width, repeats, stride) in enumerate(_STAGES, 1):
            rest = (Block(width, width, expansion, 1) for _ in range(repeats - 1))
            layers[f"block{stage}"] = nn.Sequential(Block(inputs, width, expansion, stride), *rest)
            inputs = width
        layers["widen"] = conv_norm(inputs, 1280, 1)
        super().__init__(layers | head(1280, classes))
