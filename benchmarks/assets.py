"""The models and images of the benchmarks, read without Feint so that peers get the same input."""

import csv
import io
import os
import runpy
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import timm
import torch
from PIL import Image
from torchvision.transforms import Normalize


def root():
    return Path(os.environ["FEINT_ASSETS"])


def resnet20(name):
    return runpy.run_path(str(root() / "models/nets.py"))[name]().requires_grad_(False)


def hub_model(name):
    network = timm.create_model(f"hf-hub:timm/{name}", pretrained=True)
    normalize = Normalize(network.pretrained_cfg["mean"], network.pretrained_cfg["std"])
    return torch.nn.Sequential(normalize, network).eval().requires_grad_(False)


def as_floats(pictures):
    return torch.from_numpy(np.stack(pictures)).permute(0, 3, 1, 2).contiguous().float() / 255


def cifar10(start, stop, file="test-00000-of-00001.parquet"):
    rows = pq.read_table(root() / "data/cifar10" / file)[start:stop].to_pylist()
    pictures = [Image.open(io.BytesIO(row["img"]["bytes"])).convert("RGB") for row in rows]
    return as_floats(pictures), torch.tensor([row["label"] for row in rows])


def svhn(count):
    arrays = np.load(root() / "data/svhn_sample.npz")
    chosen = np.random.default_rng(0).permutation(len(arrays["labels"]))[:count]
    return as_floats(arrays["images"][chosen]), torch.from_numpy(arrays["labels"][chosen]).long()


def nips17(start, stop, size=299):
    """Images, labels and target classes."""
    folder = root() / "data/nips17"
    with open(folder / "images.csv", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))[start:stop]
    pictures = [Image.open(folder / "images" / f"{row['ImageId']}.png") for row in rows]
    images = as_floats([picture.convert("RGB").resize((size, size)) for picture in pictures])
    labels = torch.tensor([int(row["TrueLabel"]) - 1 for row in rows])
    return images, labels, torch.tensor([int(row["TargetClass"]) - 1 for row in rows])
