import math
from pathlib import Path

import numpy as np
import ot
import pytest
import scipy.special
import scipy.stats
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from toys import CNN, EPS, Linear, shapes_data

import feint
from feint import FeintError
from feint.geometry.threat import Threat
from feint.training.batches import augment
from feint.training.defenses import DEFENSES, bat, feature_scattering, gce, resolve, trades
from feint.training.learner import Learner
from feint.training.recipe import Recipe

DATA = shapes_data(240, seed=5)
QUICK = {"epochs": 2, "batch_size": 24, "eps": EPS, "crop": False, "flip": False}


def logits(seed, rows=6):
    return 2 * torch.randn(
        rows, 4, generator=torch.Generator().manual_seed(seed), dtype=torch.float64
    )


def test_bat_labels_match_the_published_vector():
    soft = bat.adversarial_labels(torch.tensor([[0.7, 0.2, 0.1]]), torch.tensor([0]), 9)
    assert soft[0].tolist() == pytest.approx([0.89872, 0.00142, 0.09986], abs=1e-5)


def test_the_transport_plan_matches_pot():
    cost = 0.1 * torch.rand(8, 8, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    uniform = np.full(8, 1 / 8)
    plan = feature_scattering.transport_plan(cost, tolerance=0, rounds=500)
    assert np.allclose(plan, ot.sinkhorn(uniform, uniform, cost.numpy(), 0.01), atol=1e-4)


def test_gradients_flow_through_sinkhorns_iterations():
    distance = feature_scattering.transport_distance
    assert torch.autograd.gradcheck(lambda z: distance(logits(0), z), logits(1).requires_grad_())


@given(st.integers(0, 1000))
def test_trades_and_gce_match_scipy(seed):
    first, second = logits(seed), logits(seed + 1)
    p, q = (scipy.special.softmax(z.numpy(), 1) for z in (first, second))
    assert np.allclose(trades.divergence(first, second), scipy.stats.entropy(p, q, axis=1))
    expected = -(p[:, 0] ** 0.333 * scipy.stats.entropy(p[:, 1:], axis=1)).mean() / math.log(4)
    assert gce.guided_complement_entropy(first, torch.zeros(6).long(), 0.333) == pytest.approx(
        expected, abs=1e-4
    )


def test_madrys_loss_is_the_exact_worst_case_on_a_linear_model():
    model = Linear(2)
    images, labels = model.examples(16)
    normal = (model.layer.weight[0] - model.layer.weight[1]).abs().sum()
    expected = F.softplus(normal * (0.01 - model.boundary(images, "linf"))).mean()
    learner = Learner(model, Threat("linf", 0.01), images[:2], "float32")
    assert resolve("madry").loss(learner, images, labels).item() == pytest.approx(
        expected.item(), rel=1e-4
    )


@pytest.mark.parametrize("name", ["standard", "madry", "fb-pgd-d", "trades", "bat", "fs"])
def test_with_no_budget_each_loss_is_its_clean_formula(name):
    model = Linear(4)
    images, labels = model.examples(12)
    log_p, one_hot = model(images).log_softmax(1).detach(), F.one_hot(labels, 4).float()
    soft = {
        "fs": one_hot * 0.5 + (1 - one_hot) * 0.5 / 3,
        "bat": bat.adversarial_labels(log_p.exp(), labels, 9),
    }.get(name, one_hot)
    loss = resolve(name).loss(
        Learner(model, Threat("linf", 0), images[:2], "float32"), images, labels
    )
    assert loss.item() == pytest.approx(-(soft * log_p).sum(1).mean().item(), rel=1e-4)


def test_crafting_sees_fresh_weights_and_leaves_the_statistics_alone(cnn):
    images = DATA[0][:4]
    learner = Learner(cnn, Threat("linf", EPS), images, "float32")
    learner.logits(DATA[0][4:40])
    cnn.stem[0].weight.data.mul_(1.5)
    statistics = cnn.stem[1].running_mean.clone()
    with learner.crafting():
        assert torch.allclose(learner.look(images).logits, cnn(images), atol=1e-3)
    assert cnn.training
    assert torch.equal(cnn.stem[1].running_mean, statistics)


@pytest.mark.parametrize("name", DEFENSES)
def test_every_defence_learns_and_its_folder_is_a_model(name, device):
    run = feint.train(name, "wrn-10-1", *DATA, **QUICK | {"epochs": 4}, device=device)
    result = feint.evaluate(run.path, *shapes_data(50, seed=6), eps=0)
    assert result.clean_accuracy > 0.5
    assert len(run.records) == 4
    assert {"best.safetensors", "last.safetensors", "report.html"} <= {
        f.name for f in run.path.iterdir()
    }


def test_a_stopped_run_continues_to_the_same_weights():
    def stop(epoch):
        raise KeyboardInterrupt

    model, state = CNN(), torch.get_rng_state()
    feint.train("trades", model, *DATA, **QUICK, out="unbroken")
    with pytest.raises(KeyboardInterrupt):
        feint.train("trades", model, *DATA, **QUICK, out="stopped", on_epoch=stop)
    epochs = []
    feint.train("trades", model, *DATA, **QUICK, out="stopped", on_epoch=epochs.append)
    ours, theirs = (load_file(f"{run}/last.safetensors") for run in ("stopped", "unbroken"))
    assert [epoch["epoch"] for epoch in epochs] == [2]
    assert all(torch.equal(ours[key], theirs[key]) for key in theirs)
    assert torch.equal(torch.get_rng_state(), state)
    assert feint.load_model("stopped", arch=model)(DATA[0]).shape == (240, 5)


def test_divergence_stops_with_advice():
    with pytest.raises(FeintError, match=r"diverged in epoch 1.*--lr"):
        feint.train("standard", "wrn-10-1", *DATA, **QUICK, lr=1e30, out="run")
    assert not Path("run/last.safetensors").exists()


def test_the_papers_recipe_and_its_shorter_forms():
    full = Recipe().completed("cifar10", 50_000, 128)
    assert [full.rate(e) for e in (59.9, 60, 90, 199)] == pytest.approx([0.1, 0.01, 0.001, 0.001])
    short = Recipe(epochs=10).completed("data/train_32x32.mat", 1000, 128)
    assert [short.rate(e) for e in (6.9, 7, 9)] == pytest.approx([0.01, 0.001, 0.0001])
    assert (full.flip, short.flip) == (True, False)


def test_augmentation_shifts_and_mirrors_each_image_on_its_own():
    image = torch.rand(1, 3, 8, 8)
    padded = F.pad(image[0], (1,) * 4)
    crops = [padded[:, top : top + 8, left : left + 8] for top in range(3) for left in range(3)]
    options = torch.stack(crops + [crop.flip(2) for crop in crops])
    matches = (
        (augment(image.expand(400, -1, -1, -1), True, True)[:, None] == options).flatten(2).all(2)
    )
    assert matches.any(1).all()
    assert matches.any(0).all()
