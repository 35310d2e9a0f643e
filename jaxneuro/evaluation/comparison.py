"""Fit several models to one recording, and score them all on the same held-out spikes."""

import csv
import io
import math
import time
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO
from urllib.parse import quote

import numpy as np
from jaxtyping import Float, PRNGKeyArray

from jaxneuro.data.trials import Trials
from jaxneuro.evaluation.candidates import (
    BASELINE,
    CANDIDATES,
    Candidate,
    Models,
    choose_candidates,
)
from jaxneuro.evaluation.cross_validation import fit_best, was_interrupted
from jaxneuro.evaluation.held_out import held_out_score, hold_out
from jaxneuro.evaluation.scores import check_scorable
from jaxneuro.evaluation.splits import split
from jaxneuro.fitting.driver import as_key
from jaxneuro.io.storage.files import writer
from jaxneuro.io.storage.replacing import Writer, replace_files
from jaxneuro.models.protocol import Model
from jaxneuro.solvers.result import Fit, Status

if TYPE_CHECKING:
    from matplotlib.figure import Figure

TEST_FRACTION = 0.2


@dataclass(frozen=True, eq=False)
class Row:
    """One model's result.

    Attributes:
        name: What the model was called.
        status: The fit's `Status` in lower case, or "error" if the model raised one.
        seconds: Spent on fitting and scoring, compilation included.
        bits_per_spike: NaN if the model failed.
        inferred: The field of the test trials' posterior that `shows` names.
    """

    name: str
    status: str
    seconds: float
    bits_per_spike: float = math.nan
    model: Model | None = None
    fit: Fit | None = None
    shows: str | None = None
    inferred: Float[np.ndarray, "trial time latent"] | None = None

    @property
    def is_baseline(self) -> bool:
        return self.name == BASELINE


@dataclass(frozen=True, eq=False, repr=False)
class Comparison:
    """What `compare` found. `scored` is the part of `test` that was hidden from inference."""

    rows: list[Row]
    split_summary: str
    test: Trials
    scored: Trials

    def __getitem__(self, name: str) -> Row:
        return {row.name: row for row in self.rows}[name]

    def __repr__(self) -> str:
        labels = [row.name + " (constant rate)" * row.is_baseline for row in self.rows]
        width = max(map(len, labels))
        table = [f"{'model':{width}}  bits/spike  seconds  status"] + [
            f"{label:{width}}  {row.bits_per_spike:10.4f}  {row.seconds:7.1f}  {row.status}"
            for label, row in zip(labels, self.rows, strict=True)
        ]
        return "\n".join([self.split_summary, "", *table])

    def write_csv(self, path: str | Path) -> None:
        replace_files({path: self._write_scores})

    def save_fits(self, folder: str | Path) -> None:
        """Write each model's fit to `NAME.npz` in the folder, with the unit ids of its columns."""
        self._replace(Path(folder), {}, [row.name for row in self.rows])

    def write(self, folder: str | Path, title: str = "") -> None:
        """All that the command writes, in place of an earlier run's files, or else none of it."""
        folder, figure = Path(folder), self.figure(title)
        others: dict[Any, Writer] = {
            folder / "scores.csv": self._write_scores,
            folder / "comparison.png": lambda file: figure.savefig(file, format="png"),
        }
        self._replace(folder / "fits", others, [*CANDIDATES, *(row.name for row in self.rows)])

    def _replace(self, folder: Path, others: dict[Any, Writer], names: list[str]) -> None:
        """Write the fits, and remove any earlier one by these names that has no successor."""
        folder = folder.expanduser()
        folder.mkdir(parents=True, exist_ok=True)
        paths = {name: folder / f"{quote(name, safe=' ')}.npz" for name in names}
        fits = {
            paths[row.name]: writer(row.model, row.fit, unit_ids=self.test.unit_ids)
            for row in self.rows
            if row.model is not None and row.fit is not None
        }
        replace_files(others | fits)
        for stale in paths.values() - fits.keys():
            stale.unlink(missing_ok=True)

    def _write_scores(self, file: BinaryIO) -> None:
        table = csv.writer(text := io.StringIO(), lineterminator="\n")
        table.writerow(["model", "bits_per_spike", "seconds", "status"])
        for row in self.rows:
            # An apostrophe stops a spreadsheet from running the name as a formula.
            name = "'" * str(row.name).lstrip().startswith(tuple("=+-@")) + str(row.name)
            table.writerow([name, f"{row.bits_per_spike:.6f}", f"{row.seconds:.3f}", row.status])
        file.write(text.getvalue().encode())

    def figure(self, title: str = "") -> "Figure":
        """A raster of test trials, each model's states or latents, and the scores."""
        from jaxneuro.plot.comparison import comparison_figure  # matplotlib is slow to import.

        return comparison_figure(self, title)


def compare(
    data: Trials,
    models: Models = None,
    *,
    key: PRNGKeyArray | None = None,
    progress: bool | None = None,
    stratify: Any = None,
    group: Any = None,
) -> Comparison:
    """Fit each model to four trials in five, and co-smooth every fourth neuron of the fifth.

    A model that fails warns and gets a row without a score. Ctrl-C keeps the rows so far.

    Args:
        data: Spike counts. A continuous recording is split into blocks.
        models: Names such as "hmm", or a dict of your own models by name; by default, all that
            have a name. The constant-rate "gamma_poisson" always comes first.
        key: Starts the fits. The split does not depend on it.
        progress: As in `jn.fit`.
        stratify, group: As in `jn.split`.
    """
    candidates = choose_candidates(models)
    train, test = split(data, test_fraction=TEST_FRACTION, stratify=stratify, group=group)
    _, scored = hold_out(test)
    check_scorable(scored, name="The held-out units of the test trials")
    key = as_key(key)

    rows = []
    for name, candidate in candidates.items():
        started = time.perf_counter()
        try:
            results = _evaluate(candidate, train, test, key, progress)
        except KeyboardInterrupt:
            results = {"status": "interrupted"}
        except Exception as error:
            warnings.warn(f"{name} failed with {type(error).__name__}: {error}", stacklevel=2)
            results = {"status": "error"}
        rows.append(Row(name, seconds=time.perf_counter() - started, **results))
        if rows[-1].status == "interrupted":
            break
    return Comparison(rows, _describe_split(data, train, test, scored), test, scored)


def _evaluate(
    candidate: Candidate, train: Trials, test: Trials, key: PRNGKeyArray, progress: bool | None
) -> dict:
    """The fields of the candidate's `Row`."""
    model = candidate.model_class(**candidate.settings(train))
    visible, scored = hold_out(test)
    fit = fit_best(
        model,
        train,
        key=key,
        num_restarts=candidate.num_restarts,
        tol=candidate.tol,
        progress=progress,
    )
    results = {"model": model, "fit": fit, "status": Status(int(fit.status)).name.lower()}
    if fit.failed:
        return results
    results["bits_per_spike"] = float(held_out_score(model, fit.params, visible, scored))
    if candidate.shows is not None and not was_interrupted(fit):
        inferred = getattr(model.infer(fit.params, visible), candidate.shows)
        results |= {"shows": candidate.shows, "inferred": np.asarray(inferred)}
    return results


def _describe_split(data: Trials, train: Trials, test: Trials, scored: Trials) -> str:
    pieces = "trials" if len(train) + len(test) == len(data) else "blocks"
    if data.num_neurons == 1:
        held_out = "every fourth bin of the only unit"
    elif data.num_neurons < 4:
        held_out = f"the last of {data.num_neurons} units"
    else:
        held_out = f"{data.num_neurons // 4} of {data.num_neurons} units (index % 4 == 3)"
    spikes = np.asarray(scored.counts).sum(dtype=np.int64)
    return (
        f"Split: {len(train)} training and {len(test)} test {pieces}\n"
        f"Held out in the test {pieces}: {held_out}, {spikes:,} spikes"
    )
