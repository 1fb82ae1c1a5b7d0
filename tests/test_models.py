from pathlib import Path

import pytest
import skimage.data
import timm
import torch
from PIL import Image
from safetensors.torch import save_file

import feint
from feint import FeintError
from feint.models import architectures, checkpoints

IMAGES = torch.rand(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("wrn-28-10", 36_479_194),
        ("resnet18", 11_173_962),
        ("mobilenetv2", 2_296_922),
        ("densenet121", 6_956_298),
    ],
)
def test_published_parameter_counts(name, count):
    with torch.device("meta"):
        network = architectures.build(name, 10)
        assert network(torch.empty(2, 3, 32, 32)).shape == (2, 10)
    assert sum(parameter.numel() for parameter in network.parameters()) == count


@pytest.fixture
def wrn():
    return architectures.build("wrn-10-2", 10).eval()


def prefixed(prefix, weights):
    return {prefix + key: value for key, value in weights.items()}


MEAN, STD = (torch.tensor(values).view(1, 3, 1, 1) for values in checkpoints.CIFAR10)
LAYOUTS = {
    "scatter.pt": (lambda w: {"net": prefixed("module.basic_net.", w), "epoch": 3}, 2 * IMAGES - 1),
    "trades.pt": (lambda w: w | {"sub_block1.layer.0.bn1.weight": torch.ones(1)}, IMAGES),
    "Carmon2019Unlabeled.pt": (lambda w: {"state_dict": prefixed("module.", w)}, IMAGES),
    "Hendrycks2019Using.pt": (lambda w: prefixed("_orig_mod.model.", w), 2 * IMAGES - 1),
    "rice.pt": (lambda w: w | {"mu": MEAN, "sigma": STD}, (IMAGES - MEAN) / STD),
}


@pytest.mark.parametrize("file", LAYOUTS)
def test_published_layouts_load_with_their_normalisation(file, wrn):
    pack, expected_input = LAYOUTS[file]
    torch.save(pack(dict(wrn.state_dict())), file)
    assert torch.allclose(
        feint.load_model(file, "wrn-10-2")(IMAGES), wrn(expected_input), atol=1e-5
    )


def test_the_deepmind_layout():
    network = architectures.wrn.WideResNet(10, 2, 10, deepmind=True).eval()
    names = {
        "bn1": "batchnorm_0",
        "bn2": "batchnorm_1",
        "conv1": "conv_0",
        "conv2": "conv_1",
        "convShortcut": "shortcut",
    }
    weights = {}
    for key, value in network.state_dict().items():
        parts = key.split(".")
        if key.startswith("block"):
            weights[f"layer.{int(key[5]) - 1}.block.{parts[2]}.{names[parts[3]]}.{parts[4]}"] = (
                value
            )
        else:
            top = {"conv1": "init_conv", "bn1": "batchnorm", "fc": "logits"}[parts[0]]
            weights[f"{top}.{parts[1]}"] = value
    torch.save(weights, "w.pt")
    loaded = feint.load_model("w.pt", "wrn-10-2")
    assert torch.allclose(loaded(IMAGES), network((IMAGES - MEAN) / STD), atol=1e-5)


class Payload:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


def test_doubtful_checkpoints_are_refused(wrn):
    weights = dict(wrn.state_dict())
    save_file(weights, "bare.safetensors")
    torch.save({key: w for key, w in weights.items() if key != "fc.bias"}, "partial.pt")
    torch.save({"state_dict": weights, "extra": Payload()}, "code.pt")
    Path("page.pt").write_text("\n<!DOCTYPE html><html>Quota exceeded")
    Path("cut.pt").write_bytes(Path("partial.pt").read_bytes()[:999])
    for file, arch, normalization, message in [
        ("bare.safetensors", None, None, "--arch"),
        ("bare.safetensors", "wrn-10-2", None, "--mean and --std"),
        ("bare.safetensors", "wrn-16-2", checkpoints.SYMMETRIC, "does not fit"),
        ("partial.pt", "wrn-10-2", checkpoints.SYMMETRIC, "lacks fc.bias"),
        ("code.pt", "wrn-10-2", None, "never runs"),
        ("page.pt", "wrn-10-2", None, "HTML page"),
        ("cut.pt", "wrn-10-2", None, "not a readable checkpoint"),
        ("gone.pt", None, None, "no model at"),
    ]:
        with pytest.raises(FeintError, match=message):
            feint.load_model(file, arch, normalization)
    assert not Path("ran").exists()


def test_model_files():
    Path("helper_of_net.py").write_text("WIDTH = 7")
    Path("net.py").write_text(
        "from torch import nn\nfrom helper_of_net import WIDTH\n"
        "def build(): return nn.Sequential(nn.Flatten(), nn.Linear(3072, WIDTH))\n"
        "def nothing(): pass\ndef broken(): 1 / 0\n"
    )
    assert feint.load_model("net.py:build")(IMAGES).shape == (2, 7)
    for name, message in [
        ("net.py", "Name the function"),
        ("net.py:bild", "choose from build"),
        ("net.py:nothing", "returned NoneType"),
        ("net.py:broken", "raised ZeroDivisionError"),
    ]:
        with pytest.raises(FeintError, match=message):
            feint.load_model(name)


@pytest.mark.parametrize(
    "name", ["timm/resnet18.a1_in1k", "microsoft/resnet-50", "google/vit-base-patch16-224"]
)
def test_hub_models_match_their_own_pipelines(name, hub):
    photo = Image.fromarray(skimage.data.chelsea())
    photo.save("cat.png")
    if name.startswith("timm/"):
        network = timm.create_model(f"hf-hub:{name}", pretrained=True).eval()
        expected = network(
            timm.data.create_transform(**timm.data.resolve_model_data_config(network))(photo)[None]
        )
    else:
        from transformers import AutoImageProcessor, AutoModelForImageClassification

        inputs = AutoImageProcessor.from_pretrained(name)(photo, return_tensors="pt")
        expected = AutoModelForImageClassification.from_pretrained(name)(**inputs).logits
    result = feint.evaluate(name, "cat.png", eps="4/255", attacks="pgd")
    output = result.model(result.data.read([0]))
    assert torch.allclose(getattr(output, "logits", output), expected, atol=1e-3)
    assert result.summary["search"]["path"].startswith("fast copy")
    assert result.robust_accuracy == 0
