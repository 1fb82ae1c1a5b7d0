"""timm and Transformers models from the Hugging Face hub, with their own preprocessing."""

import json
from pathlib import Path

from PIL import Image

from feint.errors import FeintError, one_line
from feint.geometry.pictures import to_picture
from feint.models.classifier import Card, Classifier


def load_hub(name: str) -> Classifier:
    """A hub name, or a folder saved by either library."""
    try:
        is_timm = name.startswith("timm/") or "model_type" not in _config(name)
        return _load_timm(name) if is_timm else _load_transformers(name)
    except FeintError:
        raise
    except Exception as error:  # each library and its HTTP client has errors of its own
        raise FeintError(
            f"The model {name} is not a file here and did not load from the hub: {one_line(error)}."
        ) from error


def _config(name: str) -> dict:
    from huggingface_hub import hf_hub_download

    local = Path(name) / "config.json"
    path = local if local.is_file() else Path(hf_hub_download(name, "config.json"))
    return json.loads(path.read_text(encoding="utf-8"))


def _load_timm(name: str) -> Classifier:
    import timm

    origin = "local-dir" if Path(name).is_dir() else "hf-hub"
    network = timm.create_model(f"{origin}:{name}", pretrained=True)
    config = timm.data.resolve_model_data_config(network)
    to_levels = timm.data.create_transform(**config, normalize=False)

    def resize(picture: Image.Image) -> Image.Image:
        return to_picture(to_levels(picture))

    names = network.pretrained_cfg.get("label_names") or ()
    card = Card(name, tuple(config["input_size"][1:]), resize, names)
    return Classifier(network, card, (config["mean"], config["std"]))


def _load_transformers(name: str) -> Classifier:
    try:
        import transformers
    except ImportError:
        raise FeintError(f"{name} needs Transformers: pip install transformers.") from None

    transformers.utils.logging.disable_progress_bar()
    network, loading = transformers.AutoModelForImageClassification.from_pretrained(
        name, output_loading_info=True, trust_remote_code=False
    )
    if missing := sorted(loading["missing_keys"]):
        raise FeintError(f"{name} is not a trained classifier: it has no weights for {missing[0]}.")
    processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)

    def resize(picture: Image.Image) -> Image.Image:
        levels = processor(picture, do_rescale=False, do_normalize=False, return_tensors="pt")
        return to_picture(levels["pixel_values"][0] / 255)

    size = resize(Image.new("RGB", (300, 300))).size[::-1]
    # Processors differ in how they standardise, so read the map off black and white.
    plain = [Image.new("RGB", size, colour) for colour in ("black", "white")]
    black, white = processor(plain, return_tensors="pt")["pixel_values"][:, :, 0, 0]
    std = 1 / (white - black)
    normalization = (-black * std).tolist(), std.tolist()
    labels = network.config.id2label
    names = () if labels[0] == "LABEL_0" else [labels[index] for index in range(len(labels))]
    return Classifier(network, Card(name, size, resize, names), normalization)
