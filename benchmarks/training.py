"""Training speed beside ART's trainers, and beside a plain float32 loop where ART has none."""

import tempfile
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.nn.functional as F

import feint
from benchmarks import assets, peers
from benchmarks.harness import device, measure, show, sized, stopwatch
from feint.models import Card, Classifier, architectures, checkpoints
from feint.training.defenses import DEFENSES, bat, feature_scattering, gce

EPS = 8 / 255
PEERS = dict.fromkeys(DEFENSES, "plain float32") | {"madry": "ART", "trades": "ART"}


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


def _trainer(library, defense, arch, images, labels, size, epochs, drop):
    """Returns the model and each epoch's seconds. Nobody augments, because ART does not."""
    if library == "Feint":
        recipe = {"epochs": epochs, "drops": str(drop), "batch_size": size, "holdout": 1}
        with tempfile.TemporaryDirectory() as folder:
            run = feint.train(
                defense, arch, images, labels, **recipe, crop=False, flip=False, out=folder
            )
            model = feint.load_model(f"{folder}/last.safetensors").to(device())
            return model, run.records["seconds"].to_pylist()

    if library == "ART":
        import art.defences.trainer  # noqa: F401
    torch.manual_seed(0)
    model = Classifier(architectures.build(arch, 10), Card(arch), checkpoints.SYMMETRIC)
    optimizer = torch.optim.SGD(model.to(device()).parameters(), 0.1, 0.9, weight_decay=2e-4)
    images, labels, seconds = images[1:], labels[1:], []

    def epoch():
        if library == "ART":
            return art_fit(defense, model, optimizer, images, labels, size)
        for batch in torch.randperm(len(images), device=device()).split(size):
            plain_loss(defense, model, images[batch], labels[batch]).backward()
            optimizer.step()
            optimizer.zero_grad()
        return None

    for number in range(epochs):
        optimizer.param_groups[0]["lr"] = 0.1 if number < drop else 0.01
        seconds.append(stopwatch(epoch)[1])
    return model, seconds


def _speed(library, defense, arch, steps, size, epochs):
    data = assets.cifar10(0, steps * size + 1, "train")
    seconds = _trainer(library, defense, arch, *data, size, epochs, epochs)[1]
    return lambda: steps * size / seconds[-1]


def speed(arch, steps_of, size=None, epochs=2):
    """The last epoch counts, so an earlier one takes the cost of first use."""
    rows = []
    for defense, steps in steps_of.items():
        batch = size or DEFENSES[defense].batch_size
        # ART's first use is lost in its epoch, unless that is on a GPU.
        theirs = sized(1, epochs) if PEERS[defense] == "ART" else epochs
        ours = measure(_speed, "Feint", defense, arch, steps, batch, epochs)
        peer = measure(_speed, PEERS[defense], defense, arch, steps, batch, theirs)
        rates = f"{ours.value:.1f}", f"{peer.value:.1f}", f"{ours.value / peer.value:.1f}x"
        rows.append(
            [defense, PEERS[defense], f"{steps} x {batch}", *rates, f"{ours.gigabytes:.1f}"]
        )
    header = ["Defence", "Peer", "Steps", "Images/s", "Theirs", "Ratio", "Peak GB"]
    show(f"Training {arch}", header, rows)


def _steps(cheap, one_step, ten_steps):
    steps = dict.fromkeys(("standard", "gce"), cheap) | dict.fromkeys(("bat", "fs"), one_step)
    return steps | dict.fromkeys(("madry", "trades", "fb-pgd-d"), ten_steps)


def small():
    speed("wrn-10-2", sized(_steps(16, 12, 4), _steps(150, 100, 20)))


def large():
    speed("wrn-28-10", sized(_steps(2, 2, 1), _steps(80, 40, 10)), sized(24, None))


def _accuracy(library, defense, arch, count, epochs):
    data, size = assets.cifar10(0, count + 1, "train"), DEFENSES[defense].batch_size
    model = _trainer(library, defense, arch, *data, size, epochs, epochs - 1)[0]
    result = feint.evaluate(model, *assets.cifar10(0, 2000), attacks="cw")
    return lambda: f"{result.clean_accuracy:.1%} / {result.robust_accuracy:.1%}"


def accuracy(arch="wrn-10-2", count=7680, epochs=5):
    """Nothing here is timed, so on a GPU several train at once."""
    peers.activate()
    import art  # noqa: F401  (its first import writes a file, which two at once would spoil)

    with ThreadPoolExecutor(sized(1, 4)) as several:
        runs = {
            (defense, who): several.submit(measure, _accuracy, who, defense, arch, count, epochs)
            for defense in sorted(PEERS, key=PEERS.get)
            for who in (PEERS[defense], "Feint")
        }
    rows = [
        [defense, peer, *(runs[defense, who].result().value for who in ("Feint", peer))]
        for defense, peer in PEERS.items()
    ]
    title = f"{arch} after {epochs} epochs of {count} images: clean / under CW-20"
    show(title, ["Defence", "Peer", "Feint", "The peer's"], rows)
