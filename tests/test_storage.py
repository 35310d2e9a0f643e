"""Saved fits. The files in `saved/format-1` must open in every later release: never rewrite one."""

import dataclasses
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
from jaxneuro.io.storage.schema import KINDS
from jaxneuro.models.distributions import distributions, tensorflow_probability

SAVED = Path(__file__).parent / "saved" / "format-1"
with np.load(SAVED / "options-predictions.npz") as options:
    OPTIONS = options.files
DATA = jn.trials([[1, 0], [2, 5]])


@pytest.fixture
def path(tmp_path):
    jn.save(path := tmp_path / "fit", jn.GammaPoisson(), jn.fit(jn.GammaPoisson(), DATA))
    return path


@each_case(variants=True)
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


@pytest.mark.parametrize("name", OPTIONS)
def test_format_1_keeps_every_option(name, tmp_path):
    model, fit = jn.load(SAVED / f"{name}.npz")
    with (
        np.load(SAVED / "predictions.npz") as file,
        np.load(SAVED / "options-predictions.npz") as of,
    ):
        counts, inputs, expected = file["counts"], file["inputs"], of[name]
    values = {"glm-bernoulli": np.minimum(counts, 1), "gpfa-real-valued": counts - 0.5}
    real_valued = name == "gpfa-real-valued"
    data = jn.trials(
        values.get(name, counts), bin_width=0.1, inputs=inputs, real_valued=real_valued
    )
    params = (jn.best(fit) if fit.status.ndim else fit).params
    assert_close(model.predict(params, data), expected, rtol=1e-3)
    jn.save(tmp_path / "again", model, fit)
    assert_close(jn.load(tmp_path / "again")[1], fit)


def test_the_schema_has_every_field_of_every_kind():
    for name, kind in KINDS.items():
        fields = {field.name for field in dataclasses.fields(kind.type)}
        assert fields == set(kind.attributes.values()), f"{name} changed, so the format must too"


def test_no_class_name_is_in_a_file(path):
    with np.load(path) as file:
        assert b"GammaPoisson" not in file["header"].item()


def test_a_subclass_that_was_saved_before_its_base_had_some_field_still_opens(path):
    class Tagged(jn.GammaPoisson):
        tag: str = "mine"

    with np.load(SAVED / "gamma-poisson.npz") as file:
        arrays = dict(file)
    header = json.loads(arrays["header"].item())
    header["model"] = {"class": "user:Tagged", "fields": header["model"]["fields"] | {"tag": "old"}}
    with path.open("wb") as file:
        np.savez(file, **arrays | {"header": np.array(json.dumps(header).encode())})
    assert eqx.tree_equal(jn.load(path)[0], Tagged(tag="old"))


def test_priors_bases_and_odd_names_survive(path):
    priors = {
        "a/b": distributions().StudentT(3.0, 0.0, 2.0),
        "a_b": [jn.Smooth(order=2), jn.Lasso()],
    }
    basis = jn.RaisedCosine(3, (0.01, 0.1), stretch=2)
    model = jn.GLM(priors, groups={"a/b": 1, "a_b": 4}, history=basis, link="softplus")
    jn.save(path, model, jn.GLMParams(np.zeros((8, 1)), [0], mean_counts=[1], bin_width=0.01))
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
        ({"jaxneuro_format": 3}, "format 3.*Upgrade"),
        ({"model": {"class": "user:Mine", "fields": {}}}, "define or import it first"),
        ({"model": {"kind": "gpfa", "fields": {}}}, "differs from that class"),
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
    with pytest.raises(TypeError, match="a model and its fit"):
        jn.save(path, fit, model)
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


def test_a_glm_of_format_1_keeps_the_lags_that_it_was_fitted_with():
    model, fit = jn.load(SAVED / "glm-late-basis.npz")
    with np.load(SAVED / "glm-late-basis-predictions.npz") as file:
        data, expected = jn.trials(file["counts"], bin_width=0.005), file["expected"]
    assert_close(model.predict(fit.params, data), expected, rtol=1e-4)
    assert model.prior == {"": []}


def test_a_design_is_saved_beside_its_fit(path):
    rng = np.random.default_rng(0)
    data, speed = jn.trials(rng.poisson(1, 200), bin_width=0.1), rng.normal(size=200)
    values = {"clock": 1.7e9 + speed, "past": speed, "angle": speed, "cue": np.array([3.0, 9.5])}
    features = {
        "clock": jn.Covariate(values["clock"], lag=0.1),
        "past": jn.Filter(speed, jn.RaisedCosine(3, (0, 0.5))),
        "angle": jn.Tuning(speed, jn.Cyclic(4)),
        "cue": jn.Events(values["cue"], (0, 0.2)),
    }
    design, data = jn.design(data, features)
    assert jn.saved_design(path) is None
    params = jn.GLMParams(np.ones((11, 1)), [0], bin_width=0.1)
    jn.save(path, jn.GLM(groups=design.groups), params, design=design)
    loaded = jn.saved_design(path)
    assert eqx.tree_equal(loaded, design)
    assert_close(loaded.inputs(data, **values), data.inputs)


def test_an_ensemble_is_saved_with_its_parameters(path):
    ensemble = jn.Ensemble(jn.GammaPoisson())
    params = jn.GammaPoissonParams([[1.0, 2], [3, 6]])
    jn.save(path, ensemble, params, unit_ids=["a", "b"])
    model, loaded = jn.load(path)
    assert_close(model.predict(loaded, DATA)[0, 0], np.array([2.0, 4]))


def test_mixed_and_transformed_priors_survive(path):
    tfd, bijectors = distributions(), tensorflow_probability().bijectors
    parts = tfd.Categorical(probs=[0.7, 0.3]), tfd.Normal([0.0, 0.0], [0.1, 2.0])
    shifted = tfd.TransformedDistribution(tfd.Normal(0.0, 1.0), bijectors.Shift(2.0))
    with jax.numpy_rank_promotion("allow"):
        for prior in (tfd.MixtureSameFamily(*parts), shifted):
            jn.save(path, jn.GLM(prior), jn.GLMParams([[0.0]], [0.0]))
            assert jn.load(path)[0].prior[""][0].distribution.log_prob(0.3) == prior.log_prob(0.3)


@pytest.mark.parametrize(
    "ids",
    [np.array([b"u0", b"\xff1"]), [7, "7"], np.array([[1, 2], [1, 3]]), np.uint64([2**63, 1])],
)
def test_unit_ids_come_back_as_they_were(path, ids):
    jn.save(path, *jn.load(path), unit_ids=ids)
    assert jn.saved_unit_ids(path).tolist() == np.asarray(ids, object).tolist()


@pytest.mark.parametrize(
    ("model", "name", "message"),
    [
        (jn.GPFA(2), "plds", "are PLDSParams, but GPFA has GPFAParams"),
        (jn.PoissonMixture(3), "hmm", "are HMMParams"),
        (jn.PoissonHMM(4), "hmm", "num_states is 4, but the parameters were fitted with 3"),
        (jn.GPFA(3), "gpfa", "num_latents is 3"),
        (jn.PLDS(3), "plds", "num_latents is 3"),
        (jn.LFADS(), "lfads", "num_factors is 64"),
        (jn.GLM(), "glm", "no use for params.mean_counts"),
        (jn.GLM(history=9), "glm", "make 9"),
    ],
)
def test_a_model_is_not_saved_with_another_models_fit(path, model, name, message):
    before = path.read_bytes()
    with pytest.raises(ValueError, match=message):
        jn.save(path, model, jn.load(SAVED / f"{name}.npz")[1])
    assert path.read_bytes() == before


@pytest.mark.parametrize("change", [{"shape": (20, 10, 2)}, {"real_valued": True}])
def test_a_checkpoint_of_the_same_bytes_as_other_data_is_refused(tmp_path, change):
    class Mean(jn.GammaPoisson):
        accepts_real_values = True

    def fit(shape=(4, 50, 2), real_valued=False):
        data = jn.trials((np.arange(400) % 7).reshape(shape), real_valued=real_valued)
        return jn.fit(Mean(), data, checkpoint=tmp_path / "running")

    assert_close(fit(), fit())
    with pytest.raises(ValueError, match="not a checkpoint of this model, data"):
        fit(**change)
