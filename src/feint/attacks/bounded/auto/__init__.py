"""``auto``: a race that spends gradients where they may pay, and an audit that checks the race."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from feint.attacks.bounded.auto import arms
from feint.attacks.bounded.base import Arena, BoundedAttack
from feint.engine import Case, Plan
from feint.settings import within

Kind = Callable[[Case, Arena, float], arms.Arm]

_AUDITS: dict[str, tuple[Kind, str]] = {
    "fitted-head": (arms.fitted_head, "gradients that bypass the classifier head"),
    "restarts": (arms.restarts, "diversified restarts"),
    "fb-pgd": (arms.fb_pgd, "FB-PGD"),
    "square": (arms.square, "a search without gradients"),
}
_SAMPLE_SHARE = 0.06
# An audit outdoes the race on an image if it gets closer by this share of the race's own gain.
# Longer runs do that on any rugged model. A rout is a larger lead, or that share of what was left.
_OUTDONE_BY, _ROUTED_BY = 0.15, 0.5
# Past these shares of the survivors, what an audit found is a pattern and not luck.
_MANY_BROKEN, _MANY_OUTDONE = 0.03, 0.2
_FULL_FORCE = 16


@dataclass(frozen=True)
class Auto(BoundedAttack):
    """The default. ``effort`` trades time for thoroughness, roughly in proportion."""

    name = "auto"

    effort: float = within(1.0, 0.1, 100)

    def run(self, arena: Arena) -> None:
        self._stage(arena, "race", arms.race, 1)
        for name, (kind, description) in _AUDITS.items():
            # On a random model, Square would only collect lucky draws.
            if kind is not arms.square or not arena.engine.random:
                self._audit(arena, name, kind, description)
        for name in ("fitted-head", "square"):
            blind = [index for index, notes in arena.survivors.items() if notes["blind"]]
            self._stage(arena, f"{name} where blind", _AUDITS[name][0], _FULL_FORCE, blind)

    def _audit(self, arena: Arena, name: str, kind: Kind, description: str) -> None:
        """Try a kind on a sample, then on all survivors if it pays, then at full force."""
        drawn = sorted(arena.survivors, key=lambda index: arena.survivors[index]["lot"])
        fewest = min(6, max(3, len(drawn) // 3))
        size = math.ceil(math.sqrt(self.effort) * max(fewest, _SAMPLE_SHARE * len(drawn)))
        score = self._stage(arena, f"{name} audit", kind, 1, drawn[:size])
        if not score["broken"] and score["outdone"] < _MANY_OUTDONE * min(size, len(drawn)):
            return
        score += self._stage(arena, name, kind, 1, drawn[size:])
        many = {"broken": _MANY_BROKEN, "routed": _MANY_OUTDONE}
        if all(score[key] < max(2, share * len(drawn)) for key, share in many.items()):
            return
        full = self._stage(arena, f"{name} in full", kind, _FULL_FORCE)
        broken, outdone = score["broken"] + full["broken"], score["outdone"]
        arena.findings.append(
            f"The model's gradients mislead at {arena.threat}: {description} broke {broken} of the "
            f"{len(drawn)} images that ordinary gradient attacks left standing, and came closer on "
            f"{outdone} more. Feint ran that attack in full on every survivor. The true accuracy "
            "may be lower still: raise the effort (auto:effort=4), and do not publish a PGD or CW "
            "figure for this model."
        )

    def _stage(
        self, arena: Arena, name: str, kind: Kind, force: int, images: Sequence[int] | None = None
    ) -> Counter[str]:
        """How many images the kind broke, and on how many it outdid or routed all before it."""

        # An audit's share of the effort goes half into its sample and half into its depth.
        effort = self.effort if kind is arms.race else force * math.sqrt(self.effort)

        def plan(case: Case, arena: Arena) -> Plan:
            case.notes["lot"] = arena.survivors[case.index].get("lot", case.rng.random())
            case.notes["margin"] = yield from kind(case, arena, effort)

        chosen = arena.survivors if images is None else images
        before = {index: dict(arena.survivors[index]) for index in chosen}
        score = Counter(broken=arena.stage(f"{self}/{name}", plan, images))
        for index in before.keys() & arena.survivors.keys() if kind is not arms.race else ():
            was, now = before[index], arena.survivors[index]
            lead = was["margin"] - now["margin"] - 2 * arena.engine.oracle.noise
            if lead > _OUTDONE_BY * was["reach"] and not arena.engine.random:
                rout = min(_ROUTED_BY * was["reach"], _OUTDONE_BY * was["margin"])
                score.update(outdone=1, routed=int(lead > rout))
            now["margin"] = min(now["margin"], was["margin"])
        return score
