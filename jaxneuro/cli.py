"""The `jaxneuro` command."""

import argparse
import contextlib
import math
import os
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import jax
import numpy as np
import platformdirs

import jaxneuro as jn
from jaxneuro.data.checks import checked_bin_width, listed
from jaxneuro.evaluation.candidates import CANDIDATES, choose_candidates
from jaxneuro.io.readers.files import read_either
from jaxneuro.spike_times.quality import MAX_UNITS

FAILED, BAD_ARGUMENT, INTERRUPTED = 1, 2, 130
DEFAULT_BIN_WIDTH = 0.02
_MOST_CACHED_BYTES = 2**29
_FILE_OPTIONS: dict[str, dict[str, Any]] = {
    "table": {"metavar": "NAME", "help": "NWB: an interval table to take as the trials"},
    "format": {"metavar": "NAME", "help": "nwb, phy, table or matlab (default: by the suffix)"},
    "time_unit": {"metavar": "UNIT", "help": "of spike times: s, ms, us, ns or min"},
    "sample_rate": {"metavar": "HZ", "type": float, "help": "for times that are sample numbers"},
    "groups": {"metavar": "LABEL", "nargs": "+", "help": "units to keep (default: not noise)"},
    "one_clock": {"action": "store_true", "default": None, "help": "times only seem to restart"},
    "max_rate": {"metavar": "HZ", "type": float, "help": "the highest mean rate (default: 500)"},
    "time_column": {"metavar": "NAME", "help": "tables: a name or a position from 0"},
    "unit_column": {"metavar": "NAME", "nargs": "+", "help": "tables: the same, or none"},
    "trial_column": {"metavar": "NAME", "nargs": "+", "help": "tables: what tells trials apart"},
    "wide": {"action": argparse.BooleanOptionalAction, "help": "tables: a column for each unit"},
    "trial_window": {
        "metavar": "SECONDS",
        "nargs": 2,
        "type": float,
        "help": "each trial's start and stop, where times restart",
    },
    "decimal": {"choices": [".", ","], "metavar": "MARK", "help": "tables: a point or a comma"},
    "variable": {"metavar": "NAME", "help": "MATLAB, .npz and NWB: which one holds the spikes"},
    "unit_variable": {"metavar": "NAME", "help": "MATLAB: each spike's unit, or none"},
    "axes": {"metavar": "ORDER", "help": "such as trial,time,neuron; of cells, trial,unit"},
}


def command() -> int:
    """`main`, in a process of its own, which may therefore change JAX's settings."""
    _keep_programs()
    return main()


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command and return its exit status."""
    arguments = _parser().parse_args(argv)
    with warnings.catch_warnings():
        warnings.showwarning = _show_warning
        try:
            return _compare(arguments)
        except (OSError, ValueError, ImportError, MemoryError) as error:
            flags = [
                _flag(name) for name in (*_FILE_OPTIONS, "bin_width") if f"{name}=" in str(error)
            ]
            flags = [
                "--no-wide" if "wide=False" in str(error) and f == "--wide" else f for f in flags
            ]
            _report(
                "error", f"{error} On the command line: {', '.join(flags)}." if flags else error
            )
            return FAILED
        except KeyboardInterrupt:
            _report("error", "Interrupted.")
            return INTERRUPTED


def _keep_programs() -> None:
    """So that a second run compiles nothing. A folder that the user gave JAX comes first."""
    if jax.config.jax_compilation_cache_dir is not None:
        return
    # JAX runs what it finds there, so only the user may write to it.
    folder = platformdirs.user_cache_path("jaxneuro") / "programs"
    with contextlib.suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if os.access(folder, os.W_OK):
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        jax.config.update("jax_compilation_cache_max_size", _MOST_CACHED_BYTES)


def _compare(arguments: argparse.Namespace) -> int:
    models = arguments.models and " ".join(arguments.models).replace(",", " ").split()
    choose_candidates(models)  # A misspelt name should not wait for a long read.
    given = {name: getattr(arguments, name) for name in _FILE_OPTIONS}
    options = {name: value for name, value in given.items() if value is not None}
    if arguments.file is None:
        for name in options:
            raise ValueError(f"{_flag(name)} applies to FILE, but no FILE was given.")
        source, width = "Simulated population", arguments.bin_width or DEFAULT_BIN_WIDTH
        data = jn.datasets.simulated_population(bin_width=width).data
        print("No file given, so this is a simulated population.")
    else:
        source = arguments.file.absolute().name
        data = _read(arguments.file, arguments.bin_width, options)
    _prepare_folder(arguments.out)
    print(f"{source}: {_describe(data)}", flush=True)

    comparison = jn.compare(
        data, models, stratify=arguments.stratify, group=arguments.keep_together
    )
    print(comparison, flush=True)
    comparison.write(arguments.out, f"{source}, {1000 * data.bin_width:g} ms bins")
    scores, figure = arguments.out / "scores.csv", arguments.out / "comparison.png"
    print(f"\nWrote {scores}, {figure} and the fits in {arguments.out / 'fits'}")

    if comparison.rows[-1].status == "interrupted":
        return INTERRUPTED
    return FAILED if any(math.isnan(row.bits_per_spike) for row in comparison.rows) else 0


def _read(file: Path, bin_width: float | None, options: dict[str, Any]) -> jn.Trials:
    """Spike times, binned, or counts as they are."""
    for name in ("unit_column", "trial_column", "unit_variable"):
        if options.get(name) in ("none", ["none"]):
            options[name] = False
    table = options.pop("table", None)
    found = read_either(file, bin_width, **options)
    if isinstance(found, jn.Trials):
        if table is not None:
            raise ValueError(f"{file} holds binned counts, to which --table does not apply.")
        return found
    data = found.bin(bin_width or DEFAULT_BIN_WIDTH, table=table)
    for reason, number in found.dropped.items():
        print(f"Spikes left out: {number:,} {reason}")
    if found.num_units <= MAX_UNITS and len(suspects := found.summary().suspects):
        _report(
            "warning",
            f"Units {listed(suspects, 40)} fire within 0.5 ms of another at ten or more times "
            "chance. They may share spikes, which inflates co-smoothing. All stay.",
        )
    return data


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _describe(data: jn.Trials) -> str:
    bins = f"{'' if data.ragged_lengths is None else 'up to '}{data.num_bins:,} bins"
    extent = f"{len(data):,} trials of {bins}" if len(data) > 1 else f"one recording of {bins}"
    spikes = np.asarray(data.counts).sum(dtype=np.int64)
    units = f"{data.num_neurons} unit{'s' * (data.num_neurons > 1)}"
    return f"{units}, {spikes:,} spikes, {extent} of {1000 * data.bin_width:g} ms"


def _prepare_folder(folder: Path) -> None:
    """Find out before the fits, not after them, that the results could not be kept."""
    hint = "Give another folder with --out."
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise OSError(f"Cannot make the folder {folder}: {error.strerror}. {hint}") from None
    if not os.access(folder, os.W_OK):
        raise OSError(f"Cannot write to the folder {folder}. {hint}")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        _report("error", f"{message}. See {self.prog} --help.")
        sys.exit(BAD_ARGUMENT)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="jaxneuro", description="Probabilistic models of neural spike trains.")
    summary = "Fit models to a recording and score them on held-out trials and units."
    commands = parser.add_subparsers(dest="command", required=True)
    add = commands.add_parser("compare", help=summary, description=summary).add_argument
    add(
        "file",
        nargs="?",
        type=Path,
        metavar="FILE",
        help="spike times or counts (default: a simulation)",
    )
    add("--bin-width", type=_seconds, metavar="SECONDS", help="for spike times, 0.02 by default")
    add("--out", type=Path, default="results", metavar="DIR", help="default: %(default)s")
    add("--models", nargs="+", metavar="NAME", help=f"of {', '.join(CANDIDATES)} (default: all)")
    add("--stratify", nargs="+", metavar="COLUMN", help="share out each value of a trial column")
    add("--keep-together", nargs="+", metavar="COLUMN", help="split by a trial column's values")
    for name, settings in _FILE_OPTIONS.items():
        add(_flag(name), **settings)
    return parser


def _seconds(text: str) -> float:
    try:
        return checked_bin_width(float(text))
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive number of seconds") from None


def _show_warning(message: Warning | str, *details: Any, **more: Any) -> None:
    _report("warning", message)


def _report(kind: str, message: object) -> None:
    print(f"jaxneuro: {kind}: {' '.join(str(message).split())}", file=sys.stderr)


if __name__ == "__main__":
    sys.exit(command())
