"""What the searches behind ``auto`` share: the loss, and work in whole grey levels."""

from dataclasses import dataclass

from torch import Tensor

from feint.attacks.losses import log_odds_against
from feint.attacks.minimal.shrinking import Shrinking
from feint.engine import Engine, Generators, Output, Rows
from feint.geometry.batch import LEVELS

# The first temperature, in standard deviations of the logits. Early on, a targeted search does best
# to raise its class against all others, and an untargeted one to court the few nearest.
_TARGETED_HEAT, _UNTARGETED_HEAT = 1.3, 0.3


@dataclass(frozen=True)
class Steering(Shrinking):
    """``rows.change`` is the current image's difference from the clean one, in whole levels."""

    def start(self, rows: Rows, rngs: Generators) -> None:
        super().start(rows, rngs)
        rows.levels = (rows.clean * LEVELS).round()
        rows.low, rows.high = -rows.levels * rows.mask, (LEVELS - rows.levels) * rows.mask
        rows.change = rows.levels * 0

    def probe(self, rows: Rows, engine: Engine, distance: Tensor) -> tuple[Tensor, Tensor]:
        """The margin at the current image, and the direction that lowers it, per level."""
        images = (rows.levels + rows.change) / LEVELS
        slope = self.task.oracle(engine).gradient(rows, images, self._soft_margin)
        margin = self.observe(rows, engine, images, slope.logits, distance)
        return margin.clamp(-1e30, 1e30), slope.gradient.div_(LEVELS)

    def _soft_margin(self, output: Output, rows: Rows) -> Tensor:
        targeted, logits = self.task.goal.targeted, output.logits
        cooling = (1 - rows.step / rows.steps).clamp_min(0.03)
        spread = logits.detach().std(1).clamp_min(1e-20)
        heat = (_TARGETED_HEAT if targeted else _UNTARGETED_HEAT) * cooling * spread
        return log_odds_against(logits / heat[:, None], rows.label) * (-heat if targeted else heat)
