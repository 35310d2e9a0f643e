import csv
import io
import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import scipy.io
from scipy import stats
from scipy.io import savemat

import jaxneuro as jn
from jaxneuro import cli
from jaxneuro.evaluation.candidates import CANDIDATES, Candidate, choose_candidates

SMALL = {"num_trials": 10, "num_neurons": 4, "bin_width": 0.1}


def read_scores(folder):
    with (folder / "scores.csv").open() as file:
        return {row["model"]: row for row in csv.DictReader(file)}


def raising(error):
    def settings(train):
        raise error

    return Candidate(jn.GammaPoisson, settings)


def test_the_simulation_is_seeded_and_poisson_about_its_rates():
    data, states, latents, rates = jn.datasets.simulated_population()
    np.testing.assert_array_equal(data.counts, jn.datasets.simulated_population().data.counts)
    residuals = (np.asarray(data.counts) - 0.02 * rates) / np.sqrt(0.02 * rates)
    assert (residuals.mean(), residuals.var()) == pytest.approx((0, 1), abs=0.02)
    assert np.mean(np.diff(states) != 0) == pytest.approx(1 - np.exp(-0.02 / 0.4), rel=0.15)
    assert latents.var() == pytest.approx(1, abs=0.2) and np.diff(latents, axis=1).var() < 0.1


def test_the_command_without_a_file(tmp_path, capsys):
    arguments = ["--bin-width", "0.1", "--out", str(tmp_path / "new"), "--models", "hmm"]
    assert cli.main(["compare", *arguments]) == 0
    printed = capsys.readouterr().out
    assert "simulated" in printed and "120 training and 30 test trials" in printed
    rows = read_scores(tmp_path / "new")
    assert list(rows) == ["gamma_poisson", "hmm"]
    assert list(rows["hmm"]) == ["model", "bits_per_spike", "seconds", "status"]
    assert {row["status"] for row in rows.values()} == {"converged"}
    scores = {name: float(row["bits_per_spike"]) for name, row in rows.items()}
    assert -0.01 < scores["gamma_poisson"] < 0 < scores["hmm"]
    assert (tmp_path / "new/comparison.png").read_bytes().startswith(b"\x89PNG")


def test_the_command_reads_tables_and_names_units_that_share_spikes(tmp_path, capsys):
    times = np.random.default_rng(0).integers(0, 60_000, (2, 400))
    rows = [
        f"{unit},{time}" for unit, own in zip("abc", times[[0, 1, 1]], strict=True) for time in own
    ]
    (tmp_path / "spikes.csv").write_text("\n".join(["unit,time", "c,5", *rows]))
    arguments = ["compare", str(tmp_path / "spikes.csv"), "--out", str(tmp_path)]
    arguments += ["--models", "gamma_poisson"]
    assert cli.main(arguments) == 1 and "--time-unit" in capsys.readouterr().err
    assert cli.main([*arguments, "--time-unit", "ms"]) == 0
    assert "Units b, c fire within 0.5 ms" in capsys.readouterr().err
    assert jn.saved_unit_ids(tmp_path / "fits/gamma_poisson.npz").tolist() == ["a", "b", "c"]
    rates = jn.load(tmp_path / "fits/gamma_poisson.npz")[1].params.rates
    np.testing.assert_allclose(rates, 400 / 60, rtol=0.1)


@pytest.mark.parametrize("name", ["counts.npy", "counts.mat"])
def test_the_command_needs_the_bin_width_and_axes_of_counts(tmp_path, capsys, name):
    counts = np.random.default_rng(0).poisson(2.0, (4, 30, 10))
    np.save(tmp_path / "counts.npy", counts)
    savemat(tmp_path / "counts.mat", {"y": counts, "time": np.arange(30) / 10})
    arguments = [
        "compare",
        str(tmp_path / name),
        "--out",
        str(tmp_path),
        "--models",
        "gamma_poisson",
    ]
    for more in (["--bin-width", "0.1"], ["--axes", "neuron,time,trial"]):
        assert cli.main(arguments) == 1 and more[0] in capsys.readouterr().err
        arguments += more
    assert cli.main(arguments) == 0
    assert f"4 units, {counts.sum():,} spikes, 10 trials" in capsys.readouterr().out


def test_a_matlab_file_of_counts_is_loaded_once(monkeypatch, tmp_path, capsys):
    savemat(path := tmp_path / "counts.mat", {"y": np.random.default_rng(0).poisson(2, (600, 4))})
    loads, load = [], scipy.io.loadmat
    monkeypatch.setattr(scipy.io, "loadmat", lambda at, **how: loads.append(at) or load(at, **how))
    arguments = ["--bin-width", "0.1", "--out", str(tmp_path), "--models", "gamma_poisson"]
    assert cli.main(["compare", str(path), *arguments]) == 0
    assert loads == [path] and "one recording of 600 bins" in capsys.readouterr().out


def test_the_command_on_a_recording(recordings, tmp_path, capsys):
    file = recordings / "sub-Jenkins_ses-small_desc-test_ecephys.nwb"
    assert cli.main(["compare", str(file), "--out", str(tmp_path), "--models", "GammaPoisson"]) == 0
    printed = capsys.readouterr().out
    assert "32,897 spikes" in printed and "26 of 107 units" in printed


@pytest.mark.parametrize(
    ("num_neurons", "scored"),
    [(1, np.s_[:, 3::4]), (3, np.s_[..., 2:]), (9, np.s_[..., 3::4])],
)
def test_the_documented_spikes_are_scored(num_neurons, scored):
    data = jn.datasets.simulated_population(**SMALL | {"num_neurons": num_neurons}).data
    comparison = jn.compare(data, {"gamma_poisson": jn.GammaPoisson(concentration=1, rate=0)})
    counts = np.asarray(data.counts, float)
    tested = (
        (counts[:, None] == np.asarray(jn.split(data, test_fraction=0.2)[1].counts))
        .all((2, 3))
        .any(1)
    )
    test = counts[tested][scored]
    trained = np.broadcast_to(counts[~tested].mean((0, 1)), counts[tested].shape)[scored]
    model, null = (stats.poisson.logpmf(test, m).sum() for m in (trained, test.mean((0, 1))))
    exact = (model - null) / test.sum() / np.log(2)
    assert comparison["gamma_poisson"].bits_per_spike == pytest.approx(exact, abs=1e-5)


def test_names_are_lenient_and_the_baseline_comes_first():
    chosen = choose_candidates(["HMM", "poisson-mixture", "PoissonHMM", "Gamma_Poisson"])
    assert list(chosen) == ["gamma_poisson", "hmm", "mixture"]
    assert choose_candidates(None) == CANDIDATES


@pytest.mark.slow
@pytest.mark.parametrize(("num_neurons", "sources"), [(1, [0]), (3, [0, 1])])
def test_the_glm_couples_from_visible_units_with_a_ridge_that_suits_them(num_neurons, sources):
    rng, shape = np.random.default_rng(0), (50, 40, num_neurons)
    gains = rng.gamma(4, 1 / 4, (50, 1, 1))  # Shared by the units, and steady through a trial.
    for means in (2 * gains * np.ones(shape), np.full(shape, 2.0)):
        data = jn.trials(rng.poisson(means), bin_width=0.1)
        comparison = jn.compare(data, "glm")
        row, ceiling = comparison["glm"], jn.bits_per_spike(means[4::5], comparison.scored)
        assert row.status == "converged"
        assert row.bits_per_spike > min(ceiling, ceiling / 4) - 0.005
        assert row.model.source_positions(num_neurons).tolist() == sources


@pytest.mark.parametrize("name", [name for name in CANDIDATES if name != "glm"])
@pytest.mark.parametrize("num_neurons", [1, 3, 50])
def test_every_entry_builds_a_model_that_takes_the_data(name, num_neurons):
    data = jn.trials(np.ones((4, 5, num_neurons)))
    CANDIDATES[name].model_class(**CANDIDATES[name].settings(data)).check(data)


@pytest.mark.filterwarnings("default:bad failed")
@pytest.mark.parametrize(
    ("error", "exit_status", "statuses", "message"),
    [
        (
            RuntimeError("two\nlines"),
            1,
            ["converged", "error", "converged"],
            "jaxneuro: warning: bad failed with RuntimeError: two lines\n",
        ),
        (KeyboardInterrupt(), 130, ["converged", "interrupted"], ""),
    ],
)
def test_other_rows_survive(monkeypatch, tmp_path, capsys, error, exit_status, statuses, message):
    monkeypatch.setitem(CANDIDATES, "bad", raising(error))
    monkeypatch.setitem(CANDIDATES, "good", Candidate(jn.GammaPoisson))
    arguments = ["--bin-width", "0.1", "--out", str(tmp_path), "--models", "bad,good"]
    assert cli.main(["compare", *arguments]) == exit_status
    assert [row["status"] for row in read_scores(tmp_path).values()] == statuses
    assert capsys.readouterr().err == message


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.nwb"], "absent.nwb"),
        (["text.nwb"], "text.nwb"),
        (["--models", "hhm"], "no model called 'hhm'"),
        (["--bin-width", "-1"], "positive number of seconds"),
        (["--bin-width", "20"], "in seconds"),
        (["--out", "text.nwb"], "--out"),
        (["--table", "trials"], "no FILE"),
        (["--bins", "3"], "--bins"),
    ],
)
def test_a_bad_file_or_argument_gets_one_line(monkeypatch, tmp_path, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text.nwb").write_text("not a recording")
    with pytest.raises(SystemExit) as stop:
        sys.exit(cli.main(["compare", *arguments]))
    (line,) = capsys.readouterr().err.splitlines()
    assert stop.value.code != 0 and message in line
    assert not (tmp_path / "results").exists()


def test_the_figure_keeps_names_literal_and_draws_latents():
    broken = r"$\nonsense{$"
    simulation = jn.datasets.simulated_population(**SMALL)
    data = jn.trials(simulation.data.counts, bin_width=0.1, unit_ids=[broken, "a", "b", "c"])
    comparison = jn.compare(data, {broken: jn.GammaPoisson()})
    comparison.rows[1] = replace(
        comparison[broken], shows="mean", inferred=simulation.latents[4::5]
    )
    figure = comparison.figure(broken)
    figure.savefig(io.BytesIO(), dpi=30)
    assert broken in [label.get_text() for label in figure.axes[0].get_yticklabels()]
    assert figure.axes[1].get_ylabel() == "Latent"


@pytest.mark.slow
def test_matplotlib_waits_for_a_figure_and_pyplot_is_never_used():
    script = (
        "import sys, jaxneuro.cli; assert 'matplotlib' not in sys.modules;"
        "import jaxneuro.plot.comparison; assert 'matplotlib.pyplot' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.slow
def test_only_the_command_keeps_programs_and_in_the_users_cache(tmp_path):
    environment = {key: value for key, value in os.environ.items() if "CACHE" not in key}
    environment |= {"HOME": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path / "cache")}
    arguments = ["compare", "--models", "gamma_poisson", "--out", str(tmp_path / "out")]
    library = f"from jaxneuro import cli; cli.main({arguments})"
    subprocess.run([sys.executable, "-c", library], env=environment, check=True)
    assert not list(tmp_path.rglob("programs"))
    subprocess.run([sys.executable, "-m", "jaxneuro.cli", *arguments], env=environment, check=True)
    (folder,) = tmp_path.rglob("programs")
    assert list(folder.glob("*-cache")) and folder.stat().st_mode & 0o077 == 0


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*.*")}


def test_a_second_run_leaves_only_its_own_files_or_else_the_first_runs(
    tmp_path, capsys, monkeypatch
):
    np.save(counts := tmp_path / "counts.npy", np.random.default_rng(0).poisson(2, (10, 30, 4)))
    out = tmp_path / "out"
    command = ["compare", str(counts), "--bin-width", "0.1", "--axes", "trial,time,neuron"]
    command += ["--out", str(out), "--models", "gamma_poisson"]
    (out / "fits").mkdir(parents=True)
    for name in ("scores.csv", "comparison.png", "fits/hmm.npz", "fits/my own.npz"):
        (out / name).write_text("earlier")
    before = files_in(out)

    def fill_the_disk(figure, file, **options):
        file.write(b"half")
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr("matplotlib.figure.Figure.savefig", fill_the_disk)
        assert cli.main(command) == 1
    assert "comparison.png: No space left" in capsys.readouterr().err and files_in(out) == before

    assert cli.main(command) == 0
    kept = [name for name, content in files_in(out).items() if content == b"earlier"]
    assert kept == ["fits/my own.npz"] and len(files_in(out)) == 4


@pytest.mark.parametrize("name", ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1"])
def test_a_name_stays_text_in_a_spreadsheet(tmp_path, name):
    data = jn.datasets.simulated_population(**SMALL).data
    jn.compare(data, {name: jn.GammaPoisson()}).write_csv(tmp_path / "scores.csv")
    assert list(read_scores(tmp_path)) == ["gamma_poisson", f"'{name}"]
