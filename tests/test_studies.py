from pathlib import Path

import numpy as np
import pytest
from toys import shapes_data

import feint
from feint import FeintError
from feint.studies.recipe import read_recipe

RECIPE = """
[scale.tiny]
data = "shapes.npz"
budgets = [2, 8]

[defaults]
data = "$data"
defense = "standard"
arch = "wrn-10-1"
epochs = 3
batch_size = 20
crop = false
flip = false

[[experiment]]
name = "budgets"
eps = "$budget/255"
attack = { FGSM = "fgsm", CW = "cw:steps=5" }
sweep = { budget = "$budgets" }
columns = "attack"
plot = "budget"
gaps = { gap = [["FGSM"], ["CW"]] }

[[experiment]]
name = "bits"
job = "minimize"
steps = 15
limit = 4
bits = [8, 2]
values = ["survival"]
"""


@pytest.fixture
def recipe():
    (x_train, y_train), (x_test, y_test) = shapes_data(200, 7), shapes_data(20, 8)
    np.savez("shapes.npz", x_train=x_train, y_train=y_train, x_test=x_test, y_test=y_test)
    np.savez("unsplit.npz", x=x_test, y=y_test)
    Path("recipe.toml").write_text(RECIPE)
    return "recipe.toml"


def test_a_study_matches_direct_calls_and_reuses_its_cells(recipe):
    study = feint.study(recipe, out="study")
    budgets, bits = study.tables
    (model,) = Path("study/cells").glob("train-*")
    fgsm, cw = (
        100 * feint.evaluate(model, "shapes.npz", attacks=a).robust_accuracy
        for a in ("fgsm", "cw:steps=5")
    )
    assert budgets.header == ["Budget", "Clean (%)", "FGSM", "CW", "gap"]
    assert budgets.rows[1][2:] == [f"{value:.1f}" for value in (fgsm, cw, fgsm - cw)]
    assert bits.rows[0] == ["8", "100.0"]
    assert Path("study/figures/budgets-1.svg").exists()

    written = {path: path.stat().st_mtime_ns for path in Path("study/cells").glob("*/summary.json")}
    feint.study(recipe, out="study", variables={"budgets": "[2, 8, 12]"})
    assert len(list(Path("study/cells").iterdir())) == len(written) + 2 == 8
    assert all(path.stat().st_mtime_ns == time for path, time in written.items())


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            "steps = 15",
            "stesp = 15",
            "experiment bits: There is no key 'stesp'; the nearest are steps",
        ),
        ("cw:steps=5", "cw:step=5", "no cw setting 'step'"),
        ("$budget/255", "$budgte/255", "no variable 'budgte'"),
        ('plot = "budget"', 'plot = "eps"', "no list of settings called 'eps'"),
        ('"wrn-10-1"', '"wrn-11-1"', "depth must be"),
        ("[defaults]", "[default]", "no key 'default'"),
        ('name = "bits"', 'name = "../bits"', "name of its own"),
        ("shapes.npz", "gone.npz", "does not exist"),
        ("shapes.npz", "unsplit.npz", "images that it trained on"),
        ("epochs = 3", "epochs = ", "not valid TOML"),
    ],
)
def test_mistakes_are_named_before_anything_runs(old, new, message, recipe):
    Path(recipe).write_text(RECIPE.replace(old, new))
    with pytest.raises(FeintError, match=message):
        feint.study(recipe, out="study")
    assert not Path("study").exists()


@pytest.mark.parametrize("scale", ["small", "full"])
def test_the_shipped_recipes_cover_the_papers(scale):
    fb_pgd, aho_lambda = (read_recipe(name, scale, {}, ()) for name in ("fb-pgd", "aho-lambda"))
    assert [len(e.cells) for e in fb_pgd.experiments] == [3 * 7 * 10, 42, 42, 54, 24]
    assert len(aho_lambda.experiments) == 7
