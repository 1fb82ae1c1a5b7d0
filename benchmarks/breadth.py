"""Every attack, and four kinds of model, from one image to thousands, beside the fastest peer."""

import tempfile
from functools import partial

import torch

import feint
from benchmarks import assets
from benchmarks.bounded import EPS, STEP, pgd_of
from benchmarks.harness import (
    best_of,
    count_correct,
    device,
    in_batches,
    measure,
    show,
    sized,
    time_in_model,
)

ROBUST = "cifar10_pgd_trained"
ATTACKS = {
    "fgsm": ("torchattacks",),
    "pgd": ("torchattacks", "adv-lib"),
    "cw": ("adv-lib",),
    "apgd-ce": ("pyautoattack", "adv-lib"),
    "apgd-t:steps=20": ("pyautoattack",),
    "fab-t:steps=20": ("pyautoattack",),
    "square:queries=500": ("pyautoattack",),
}
# The side of the images, the peer's best batch, and the numbers of images: on a CPU, then on a GPU.
MODELS = {
    "wrn-10-1": (32, (125, (1, 100, 2000)), (2000, (1, 100, 2000))),
    "wrn-28-10": (32, (8, (1, 16)), (500, (1, 100, 1000))),
    "resnet50": (224, (2, (1, 16)), (250, (1, 100, 500))),
    "vit_base_patch16_224": (224, (4, (1, 4)), (100, (1, 100))),
}


def peer_attack(library, name, model):
    if name == "pgd":
        return pgd_of(library, model, 20)
    if library == "torchattacks":
        import torchattacks

        return torchattacks.FGSM(model, EPS)
    if library == "adv-lib":
        from adv_lib.attacks import apgd, pgd_linf

        if name == "cw":
            return lambda x, y: pgd_linf(
                model, x, y, EPS, steps=20, absolute_step_size=STEP, loss_function="dl"
            )
        return lambda x, y: apgd(model, x, y, EPS, torch.inf, loss_function="ce")
    from pyautoattack import AutoAttack

    parts = AutoAttack(model, norm="Linf", eps=EPS, seed=0, device=device())
    parts.apgd_targeted.n_iter = parts.fab.n_iter = 20
    parts.square.n_queries, parts.fab.targeted = 500, True
    by_name = {"apgd-ce": parts.apgd, "apgd-t": parts.apgd_targeted}
    return (by_name | {"fab-t": parts.fab, "square": parts.square})[name.partition(":")[0]].perturb


def _attack(library, name, count):
    """The job is a robust count, so a peer also classifies the clean and the attacked images."""
    model, (images, labels) = assets.resnet20(ROBUST), assets.cifar10(1001, 1001 + count)

    def work():
        if library == "Feint":
            return int(feint.evaluate(model, images, labels, attacks=name).robust.sum())
        right = in_batches(model, sized(50, count), images).argmax(1) == labels
        attack, x, y = peer_attack(library, name, model), images[right], labels[right]
        return count_correct(model, in_batches(attack, sized(50, count), x, y), y)

    timing = best_of(work, sized(2, 3))
    return lambda: timing


def attacks():
    rows = []
    for name, peers in ATTACKS.items():
        for count in (1, sized(100, 1000)):
            runs = {who: measure(_attack, who, name, count).value for who in ("Feint", *peers)}
            peer = min(peers, key=lambda library: runs[library][1])
            (robust, ours), (their_robust, theirs) = runs["Feint"], runs[peer]
            timing = f"{ours:.3f}", f"{theirs:.3f}", f"{theirs / ours:.1f}x"
            rows.append([name, count, peer, robust, their_robust, *timing])
    header = ["Attack", "Images", "Fastest peer", "Robust", "Theirs", "Seconds", "Theirs", "Ratio"]
    show(f"Each attack on {ROBUST}", header, rows)


def _model(library, name):
    side, *settings = MODELS[name]
    (size, counts), model = sized(*settings), assets.unbreakable(name)
    images = torch.rand(counts[-1], 3, side, side, device=device())
    labels, attack = torch.zeros_like(images[:, 0, 0, 0]).long(), pgd_of(library, model, 20)
    seconds = []
    for count in counts:
        batch = count if library == "Feint" else size
        x, y = images[:count], labels[:count]
        pgd_of(library, model, sized(2, 8))(x[:size], y[:size])
        seconds.append(best_of(partial(in_batches, attack, batch, x, y), 1)[1])
    return lambda: dict(zip(counts, seconds, strict=True))


def models():
    """The worst case for Feint: no image leaves early, and each call probes the model anew."""
    rows = []
    for name in MODELS:
        ours, theirs = (measure(_model, who, name).value for who in ("Feint", "torchattacks"))
        rows += [
            [name, n, f"{ours[n]:.2f}", f"{theirs[n]:.2f}", f"{theirs[n] / ours[n]:.1f}x"]
            for n in ours
        ]
    header = ["Model", "Images", "Feint (s)", "torchattacks (s)", "Ratio"]
    show("PGD-20 on images that never fall", header, rows)


def shares():
    small, cifar = assets.resnet20(ROBUST), assets.cifar10(1000, 1200)
    large, photos = assets.hub_model("resnet50.a1_in1k"), assets.nips17(70, 72, 224)[:2]
    with tempfile.TemporaryDirectory() as runs:
        recipe = {"epochs": 1, "runs": runs, "holdout": 8, "batch_size": 64}
        paths = {
            "evaluate, ResNet-20": lambda: feint.evaluate(small, *cifar),
            "evaluate with PGD, ResNet-20": lambda: feint.evaluate(small, *cifar, attacks="pgd"),
            "evaluate, ResNet-50": lambda: feint.evaluate(large, *photos, eps="0.25/255"),
            "minimize, ResNet-20": lambda: feint.minimize(small, *cifar, limit=64),
            "minimize, ResNet-50": lambda: feint.minimize(large, *photos),
            "train with Madry, WRN-16-4": lambda: feint.train(
                "madry", "wrn-16-4", *cifar, **recipe
            ),
        }
        rows = [[name, f"{time_in_model(work):.0%}"] for name, work in paths.items()]
    show("Time inside the model", ["Path", "Share"], rows)
