"""Saved fits. The files in `saved/format-1` must open in every later release: never rewrite one."""

import json
import subprocess
import sys
import zipfile
from pathlib import Path

import equinox as eqx
import jax
import numpy as np
import pytest
from cases import assert_close, awkward, each_case, is_finite

import jaxneuro as jn
from jaxneuro.models.distributions import distributions

SAVED = Path(__file__).parent / "saved" / "format-1"
DATA = jn.trials([[1, 0], [2, 5]])


@pytest.fixture
def path(tmp_path):
    jn.save(path := tmp_path / "fit", jn.GammaPoisson(), jn.fit(jn.GammaPoisson(), DATA))
    return path


@each_case()
def test_a_loaded_fit_is_the_same_and_can_go_on(case, tmp_path):
    data = awkward(case).trials(unit_ids=list("abcdef"))
    fit = jn.fit(case.model, data)
    jn.save(tmp_path / "fit.npz", case.model, fit, unit_ids=data.unit_ids)
    model, loaded = jn.load(tmp_path / "fit.npz")
    assert eqx.tree_equal((model, loaded), (case.model, fit))
    assert_close(model.predict(loaded.params, data), case.model.predict(fit.params, data))
    assert jn.saved_unit_ids(tmp_path / "fit.npz").tolist() == list("abcdef")
    assert jn.fit(model, data, init=loaded).objective >= fit.objective - 0.05
    assert max(len(repr(each)) for each in (model, loaded, loaded.params)) < 300


@each_case()
def test_a_file_of_format_1_predicts_what_it_did(case):
    model, fit = jn.load(SAVED / f"{case.name}.npz")
    with np.load(SAVED / "predictions.npz") as file:
        counts, inputs, expected = file["counts"], file["inputs"], file[case.name]
    data = jn.trials(counts, bin_width=0.1, inputs=inputs)
    assert is_finite(fit) and fit.converged
    # The recorded GLM predictions leave out its suppression by the unknown past of a trial.
    bins = np.s_[:, len(model.history) if case.name == "glm" else 0 :]
    assert_close(model.predict(fit.params, data)[bins], expected[bins], rtol=1e-3)


def test_priors_bases_and_odd_names_survive(path):
    priors = {
        "a/b": distributions().StudentT(3.0, 0.0, 2.0),
        "a_b": [jn.Smooth(order=2), jn.Lasso()],
    }
    basis = jn.RaisedCosine(3, (0.01, 0.1), stretch=2)
    model = jn.GLM(priors, groups={"a/b": 1, "a_b": 4}, history=basis, link="softplus")
    jn.save(path, model, jn.load(path)[1])
    loaded = jn.load(path)[0]
    assert (loaded.history, loaded.groups, loaded.link) == (basis, model.groups, "softplus")
    assert loaded.prior["a_b"][0].order == 2
    assert loaded.prior["a/b"][0].distribution.log_prob(1.0) == priors["a/b"].log_prob(1.0)


def test_restarts_are_saved_whole(path):
    fits = jn.fit_restarts(jn.GammaPoisson(), DATA, num_restarts=3)
    jn.save(path, jn.GammaPoisson(), fits)
    assert_close(jn.load(path)[1], fits)


def test_a_killed_write_leaves_the_old_file_whole(path):
    before = path.read_bytes()
    script = (
        "import os, sys, jaxneuro as jn; os.fsync = lambda file: os._exit(9);"
        "jn.save(sys.argv[1], jn.GammaPoisson(5.0), jn.load(sys.argv[1])[1])"
    )
    assert subprocess.run([sys.executable, "-c", script, path]).returncode == 9
    assert path.read_bytes() == before


def test_every_kind_of_damage_is_reported(path):
    whole, fit = path.read_bytes(), jn.load(path)[1]
    for position in range(0, len(whole), 37):
        path.write_bytes(whole[:position])
        with pytest.raises(ValueError, match="cannot be loaded"):
            jn.load(path)
        path.write_bytes(whole[:position] + bytes([whole[position] ^ 1]) + whole[position + 1 :])
        try:
            loaded = jn.load(path)[1]
        except ValueError as error:
            assert "cannot be loaded" in str(error)
        else:  # The bit was one that means nothing, such as of a date.
            assert_close(loaded, fit)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"jaxneuro_format": 2}, "format 2.*Upgrade"),
        ({"model": {"class": "user:Mine", "fields": {}}}, "define or import it first"),
        ({"model": {"class": "GPFA", "fields": {}}}, "differs from that class"),
        ({"model": {"distribution": "kl_divergence", "fields": {}}}, "its header holds"),
        ({"model": {"array": "pickled"}}, "allow_pickle=False"),
    ],
)
def test_a_newer_or_strange_file_is_refused(path, change, message):
    with np.load(path) as file:
        arrays = dict(file)
    header = json.dumps(json.loads(arrays["header"].item()) | change).encode()
    with path.open("wb") as file:
        np.savez(file, **arrays | {"header": np.array(header), "pickled": np.array([{}])})
    with pytest.raises(ValueError, match=message):
        jn.load(path)


def test_what_cannot_be_saved_is_named_and_harms_no_file(path):
    model, fit = jn.load(path)
    with pytest.raises(TypeError, match=r"fit.params.odd is a set"):
        jn.save(path, model, eqx.tree_at(lambda fit: fit.params, fit, {"odd": {1}}))
    with pytest.raises(TypeError, match="a model and a Fit"):
        jn.save(path, model, fit.params)
    with pytest.raises(TypeError, match="under jit"):
        jax.jit(lambda fit: jn.save(path, model, fit))(fit)
    with pytest.raises(ValueError, match="unit_ids has 3 entries"):
        jn.save(path, model, fit, unit_ids=[1, 2, 3])
    assert [each.name for each in path.parent.iterdir()] == ["fit"]
    assert "fit.params.rates.npy" in zipfile.ZipFile(path).namelist()


def test_reprs_show_what_was_chosen():
    assert repr(jn.PoissonHMM(4, concentration=2.0)) == "PoissonHMM(num_states=4, concentration=2)"
    assert repr(jn.GLM(jn.Ridge(0.5))) == "GLM(prior=[Ridge(precision=0.5)])"
    assert (repr(jn.GLM()), repr(jn.LFADS())) == ("GLM()", "LFADS()")
