"""Training speed beside ART's trainers, and beside a plain float32 loop where ART has none."""

import tempfile

import torch
import torch.nn.functional as F

import feint
from benchmarks import assets
from benchmarks.harness import count_correct, device, measure, show, stopwatch
from feint.models import Card, Classifier, architectures, checkpoints
from feint.training.batches import augment
from feint.training.defenses import DEFENSES, bat, feature_scattering, gce

EPS = 8 / 255
TRAIN = "train-00000-of-00003.parquet"


def step_up(loss, start, clean, size):
    points = start.detach().requires_grad_()
    moved = start + size * torch.autograd.grad(loss(points), points)[0].sign()
    return moved.clamp(clean - EPS, clean + EPS).clamp(0, 1).detach()


def plain_loss(defense, model, x, y):
    """Each defence as a researcher would write it. Crafting does not compute weight gradients."""
    if defense in ("standard", "gce"):
        logits = model(x)
        return (
            F.cross_entropy(logits, y)
            if defense == "standard"
            else gce.guided_complement_entropy(logits, y, 0.333)
        )
    model.eval()
    points, body = (
        x + EPS * (2 * torch.rand_like(x) - 1),
        torch.nn.Sequential(*list(model.network)[:-1]),
    )
    with torch.no_grad():
        features = body(2 * x - 1)
        clean = model.network.fc(features)
    if defense == "bat":
        target = clean.scatter(1, y[:, None], -torch.inf).argmax(1)
        points = step_up(lambda p: -F.cross_entropy(model(p), target), points, x, EPS)
        y = bat.adversarial_labels(clean.softmax(1), y, 9)
    elif defense == "fs":
        points = step_up(
            lambda p: feature_scattering.transport_distance(clean, model(p)), points, x, EPS
        )
        y = torch.full_like(clean, 0.5 / 9).scatter(1, y[:, None], 0.5)
    else:
        guides = features[((y[:, None] != y) + torch.rand(len(y), len(y)).to(x)).argmax(1)]
        for _ in range(10):
            points = step_up(
                lambda p: F.cosine_similarity(body(2 * p - 1), guides).sum(), points, x, EPS / 4
            )
    return F.cross_entropy(model.train()(points), y)


def art_fit(defense, model, optimizer, images, labels, size):
    from art.attacks.evasion import ProjectedGradientDescent
    from art.defences.trainer import AdversarialTrainerMadryPGD, AdversarialTrainerTRADESPyTorch
    from art.estimators.classification import PyTorchClassifier

    wrapped = PyTorchClassifier(
        model, torch.nn.CrossEntropyLoss(), (3, 32, 32), 10, optimizer, clip_values=(0, 1)
    )
    budget = {"eps": EPS, "eps_step": EPS / 4, "max_iter": 10, "num_random_init": 1}
    x, y = images.cpu().numpy(), F.one_hot(labels, 10).float().cpu().numpy()
    if defense == "madry":
        AdversarialTrainerMadryPGD(wrapped, nb_epochs=1, batch_size=size, **budget).fit(x, y)
    else:
        attack = ProjectedGradientDescent(wrapped, batch_size=size, verbose=False, **budget)
        AdversarialTrainerTRADESPyTorch(wrapped, attack, 6.0).fit(
            x, y, batch_size=size, nb_epochs=1
        )


def _train(library, defense, arch, count, size):
    """One epoch at a constant rate. Feint times its own epoch, which leaves out saving."""
    images, labels = assets.cifar10(0, count + 1, TRAIN)
    torch.manual_seed(0)
    model = Classifier(architectures.build(arch, 10), Card(arch), checkpoints.SYMMETRIC).to(
        device()
    )
    optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9, weight_decay=2e-4)
    if library == "ART":
        import art.defences.trainer  # noqa: F401

    def work():
        if library == "Feint":
            recipe = {"epochs": 1, "drops": "", "batch_size": size, "holdout": 1}
            with tempfile.TemporaryDirectory() as folder:
                run = feint.train(defense, arch, images, labels, **recipe, out=folder)
                return run.summary["seconds"], feint.load_model(folder).to(device())
        if library == "ART":
            art_fit(defense, model, optimizer, images[:count], labels[:count], size)
        for batch in torch.randperm(count).split(size) if library == "plain float32" else ():
            plain_loss(defense, model, augment(images[batch], True, True), labels[batch]).backward()
            optimizer.step()
            optimizer.zero_grad()
        return None, model

    return work


def _timed_and_scored(scored, *arguments):
    (own_seconds, model), seconds = stopwatch(_train(*arguments))
    accuracy = count_correct(model.eval(), *assets.cifar10(0, scored)) / scored if scored else None
    return lambda: (own_seconds or seconds, accuracy)


def compare(arch, steps_of, size, scored):
    rows = []
    for defense, steps in steps_of.items():
        batch = size or DEFENSES[defense].batch_size
        peer, count = "ART" if defense in ("madry", "trades") else "plain float32", steps * batch
        ours, theirs = (
            measure(_timed_and_scored, scored, who, defense, arch, count, batch)
            for who in ("Feint", peer)
        )
        rates = [count / run.value[0] for run in (ours, theirs)]
        accuracies = (f"{run.value[1]:.1%}" if scored else "–" for run in (ours, theirs))
        speed = *(f"{rate:.1f}" for rate in rates), f"{rates[0] / rates[1]:.1f}x"
        rows.append(
            [defense, peer, f"{steps} x {batch}", *speed, *accuracies, f"{ours.gigabytes:.1f}"]
        )
    header = [
        "Defence",
        "Peer",
        "Steps",
        "Images/s",
        "Theirs",
        "Ratio",
        "Clean",
        "Theirs",
        "Peak GB",
    ]
    show(f"Training {arch}", header, rows)


def small():
    steps = {
        "standard": 40,
        "gce": 40,
        "bat": 30,
        "fs": 60,
        "madry": 12,
        "trades": 12,
        "fb-pgd-d": 12,
    }
    compare("wrn-10-2", steps, None, 1000)


def large():
    compare("wrn-28-10", {"standard": 2, "fs": 2, "madry": 1}, 32, 0)
