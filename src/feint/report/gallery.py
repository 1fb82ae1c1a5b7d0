"""Adversarial images beside their originals."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from feint.geometry.batch import LEVELS
from feint.geometry.color import delta_e
from feint.geometry.pictures import to_picture
from feint.geometry.texture import texture_mask
from feint.runs import Run

_LARGEST_SIDE = 640
_AHO_LAMBDA_RATIO = 0.7


@dataclass(frozen=True)
class Panel:
    title: str
    caption: str
    image: Tensor


@dataclass(frozen=True)
class Example:
    name: str
    panels: list[Panel]


def examples(run: Run) -> list[Example]:
    stored = run.gallery()
    if not stored or len(next(iter(stored.values()))["clean"]) not in (1, 3):
        return []
    rows = run.records.take(list(stored)).to_pylist()
    return [_example(run, row, images) for row, images in zip(rows, stored.values(), strict=True)]


def class_name(summary: dict[str, Any], index: int) -> str:
    names = summary["class_names"]
    return names[index].split(",")[0] if 0 <= index < len(names) else f"class {index}"


def contact_sheet(rows: Sequence[Example], side: int = 224) -> Image.Image:
    """One picture with each example's original, adversarial image and magnified change."""
    gap, font = 10, ImageFont.load_default(13)
    height = side + 4 * gap
    sheet = Image.new("RGB", (3 * (side + gap) + gap, len(rows) * height + gap), "white")
    for row, example in enumerate(rows):
        for column, panel in enumerate(example.panels[:3]):
            left, top = gap + column * (side + gap), gap + row * height
            picture = to_picture(panel.image).resize((side, side), Image.Resampling.NEAREST)
            sheet.paste(picture, (left, top))
            text = f"{example.name if column == 1 else panel.title}\n{panel.caption[:36]}"
            ImageDraw.Draw(sheet).text((left, top + side + 2), text, "black", font, spacing=2)
    return sheet


def _example(run: Run, row: dict[str, Any], images: dict[str, Tensor]) -> Example:
    clean, adversarial, summary = images["clean"], images["adversarial"], run.summary
    change = adversarial - clean
    largest = float(change.abs().max().clamp_min(1e-6))
    # A few outliers would otherwise leave the rest of the change too faint to see.
    sample = change.abs().flatten()[:: 1 + change.numel() // 2**20]
    gain = 0.5 / max(float(sample.quantile(0.999)), largest / 8)
    difference = delta_e(clean[None], adversarial[None])
    attack = summary["settings"].get("attack", {})
    ratio = attack.get("ratio") or _AHO_LAMBDA_RATIO
    mask = texture_mask(clean[None], ratio, attack.get("per_pixel", False))[0]
    heat = (difference / difference.max().clamp_min(1e-6)).sqrt() * 3
    panels = [
        Panel("Original", class_name(summary, row["prediction"]), clean),
        Panel("Adversarial", class_name(summary, row["adversarial_prediction"]), adversarial),
        Panel(
            f"Change, magnified {gain:.0f}x",
            f"at most {largest * LEVELS:.3g} grey levels",
            (0.5 + change * gain).clamp(0, 1),
        ),
        Panel("Texture mask", f"the busiest {ratio:.0%}", mask.float()),
        Panel(
            "Colour difference",
            f"ΔE up to {float(difference.max()):.1f}",
            (heat - torch.arange(3).view(3, 1, 1)).clamp(0, 1),
        ),
    ]
    if "guide" in images:
        panels.append(Panel("FB-PGD's target", f"image {row['guide_image']}", images["guide"]))
    name = f"Image {row['name']}" + (f", broken by {row['attack']}" if row.get("attack") else "")
    return Example(name, [Panel(p.title, p.caption, _middle(p.image)) for p in panels])


def _middle(image: Tensor) -> Tensor:
    """Cropped rather than scaled, so that the pixels shown are real."""
    top, left = (max(0, (side - _LARGEST_SIDE) // 2) for side in image.shape[1:])
    return image[:, top : top + _LARGEST_SIDE, left : left + _LARGEST_SIDE]
