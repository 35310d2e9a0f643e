"""The `jaxneuro` command."""

import argparse
import math
import os
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

import jaxneuro as jn
from jaxneuro.data.checks import checked_bin_width
from jaxneuro.evaluation.candidates import CANDIDATES, choose_candidates

FAILED, BAD_ARGUMENT, INTERRUPTED = 1, 2, 130


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command and return its exit status."""
    arguments = _parser().parse_args(argv)
    with warnings.catch_warnings():
        warnings.showwarning = _show_warning
        try:
            return _compare(arguments)
        except (OSError, ValueError, ImportError, MemoryError) as error:
            _report("error", error)
            return FAILED
        except KeyboardInterrupt:
            _report("error", "Interrupted.")
            return INTERRUPTED


def _compare(arguments: argparse.Namespace) -> int:
    models = arguments.models and " ".join(arguments.models).replace(",", " ").split()
    choose_candidates(models)  # A misspelt name should not wait for a long read.
    if arguments.file is None:
        if arguments.table is not None:
            raise ValueError("--table names a table of FILE, but no FILE was given.")
        source = "Simulated population"
        data = jn.datasets.simulated_population(bin_width=arguments.bin_width).data
        print("No file given, so this is a simulated population.")
    else:
        source = arguments.file.absolute().name
        data = jn.read_spikes(arguments.file).bin(arguments.bin_width, table=arguments.table)
    _prepare_folder(arguments.out)
    print(f"{source}: {_describe(data)}", flush=True)

    comparison = jn.compare(data, models)
    print(comparison, flush=True)
    scores, figure = arguments.out / "scores.csv", arguments.out / "comparison.png"
    comparison.write_csv(scores)
    comparison.figure(f"{source}, {1000 * data.bin_width:g} ms bins").savefig(figure)
    print(f"\nWrote {scores} and {figure}")

    if comparison.rows[-1].status == "interrupted":
        return INTERRUPTED
    return FAILED if any(math.isnan(row.bits_per_spike) for row in comparison.rows) else 0


def _describe(data: jn.Trials) -> str:
    bins = f"{'' if data.ragged_lengths is None else 'up to '}{data.num_bins:,} bins"
    extent = f"{len(data):,} trials of {bins}" if len(data) > 1 else f"one recording of {bins}"
    spikes = np.asarray(data.counts).sum(dtype=np.int64)
    units = f"{data.num_neurons} unit{'s' * (data.num_neurons > 1)}"
    return f"{units}, {spikes:,} spikes, {extent} of {1000 * data.bin_width:g} ms"


def _prepare_folder(folder: Path) -> None:
    """Find out before the fits, not after them, that the results could not be kept."""
    mend = "Give another folder with --out."
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise OSError(f"Cannot make the folder {folder}: {error.strerror}. {mend}") from None
    if not os.access(folder, os.W_OK):
        raise OSError(f"Cannot write to the folder {folder}. {mend}")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        _report("error", f"{message}. See {self.prog} --help.")
        sys.exit(BAD_ARGUMENT)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="jaxneuro", description="Probabilistic models of neural spike trains.")
    summary = "Fit models to a recording and score them on held-out trials and units."
    commands = parser.add_subparsers(dest="command", required=True)
    add = commands.add_parser("compare", help=summary, description=summary).add_argument
    add("file", nargs="?", type=Path, metavar="FILE", help="spike times (default: a simulation)")
    add("--bin-width", type=_seconds, default=0.02, metavar="SECONDS", help="default: %(default)s")
    add("--table", metavar="NAME", help="an interval table of the file to take as its trials")
    add("--out", type=Path, default="results", metavar="DIR", help="default: %(default)s")
    add("--models", nargs="+", metavar="NAME", help=f"of {', '.join(CANDIDATES)} (default: all)")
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
    sys.exit(main())
