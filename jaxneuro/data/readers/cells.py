"""The cells of a table as numbers and labels, through pandas. Bad ones are named by line."""

import functools
import io
import re
from typing import Any, NoReturn

import numpy as np

from jaxneuro.data.checks import optional_module
from jaxneuro.data.readers.text import Text

_MISSING = ["", "nan", "NaN", "NA", "N/A", "#N/A"]
_PLAIN_NUMBER = re.compile(r"-?(0|[1-9]\d{0,14})(\.0*)?|-?\d\.\d*e\+(0?\d|1[0-4])")
_SUMMARY = re.compile(r"(grand |sub)?(total|sum|mean|average|count)s?:?", re.IGNORECASE)


def sampled_numbers(text: Text) -> np.ndarray:
    width = len(text.names)
    cells = [cell.replace(",", ".") for row in text.sample for cell in (row + [""] * width)[:width]]
    cells = [{"false": "0", "true": "1"}.get(cell.lower(), cell) for cell in cells]
    numbers = optional_module("pandas").to_numeric(cells, errors="coerce")
    return np.reshape(numbers, (-1, width)).astype(float)


def read_frame(text: Text, labels: list[int], decimal: str | None) -> Any:
    """The rows that hold anything, indexed by line number."""
    width, start = len(text.names), text.num_skipped
    pandas = optional_module("pandas")
    frame = pandas.read_csv(
        io.BytesIO(text.contents.encode()),
        sep=text.delimiter or r"\s+",
        names=range(max([width, *map(len, text.sample)])),
        skiprows=start,
        dtype=str if decimal == "," else dict.fromkeys(labels, object),
        keep_default_na=False,
        na_values=[""],
        skipinitialspace=True,
        skip_blank_lines=False,
        low_memory=False,  # pandas 2 overlooks extra cells in the first row of each chunk.
    )
    frame.index += start + 1
    for position in labels:  # As codes, they are searched and grouped at the speed of integers.
        frame[position] = pandas.Categorical.from_codes(*frame[position].factorize())
    if (spare := frame.iloc[:, width:].notna().any(axis=1)).any():
        raise ValueError(f"Line {spare.idxmax()} has more than the {width} cells of the others.")
    return frame.dropna(how="all")


def numbers_of(cells: Any, text: Text, decimal: str | None) -> Any:
    """A column as floats. pandas has read a plain one already."""
    if cells.dtype.kind in "iuf":
        return cells.astype(float)
    written = cells.astype("string").str.strip().str.replace("−", "-").fillna("")
    commas = written[written.str.contains(",")]
    grouped = commas.str.fullmatch(r"-?[1-9]\d{0,2}(,\d{3})+(\.\d*)?").all() and len(commas)
    if grouped and decimal is None and not commas.str.contains(r"\.|,.*,").any():
        if text.delimiter != ";":
            _refuse(commas, 'could have a decimal comma or thousands. Give decimal="," or "."')
    elif grouped:
        decimal = decimal or "."
    plain = written.str.replace(",", "" if grouped and decimal == "." else ".")
    if decimal == ",":
        plain = written.str.replace(r"\.(?=\d{3}\b)", "", regex=True).str.replace(",", ".")
    numbers = optional_module("pandas").to_numeric(plain, errors="coerce").astype(float)
    if (bad := numbers.isna() & ~written.isin(_MISSING)).any():
        hint = '. Give decimal="," if it is' * bool(re.search(r"\.\d{3},", written[bad].iloc[0]))
        _refuse(written[bad], f"is not a number{hint}")
    return numbers


def _refuse(cells: Any, fault: str) -> NoReturn:
    raise ValueError(f"On line {cells.index[0]}, {cells.iloc[0][:40]!r} {fault}.")


def labels_of(frame: Any, positions: list[int], kind: str) -> tuple[np.ndarray, np.ndarray]:
    """The distinct labels and each row's place among them. They are text unless all are whole."""
    if (blank := frame[positions].isna().any(axis=1)).any():
        raise ValueError(f"On line {blank.idxmax()}, the {kind} is missing.")
    if frame.empty:
        raise ValueError("It holds no spike times.")
    cells = functools.reduce(_joined, (frame[n] for n in positions))
    codes, names = cells.cat.codes.to_numpy(), [name.strip() for name in cells.cat.categories]
    if summing := [code for code, name in enumerate(names) if _SUMMARY.fullmatch(name)]:
        _refuse(cells[np.isin(codes, summing)], f"is a summary, not a {kind}. Delete it")
    if (marked := np.char.startswith(names, "#")).any() and not marked.all():
        _refuse(cells[marked[codes]], f'could be a {kind} or a comment. Start comments with "# "')
    whole = np.array([_is_whole(name) for name in names])
    if whole.any() and not whole.all() and np.isin(names, _MISSING)[~whole].all():
        raise ValueError(f"On line {cells[~whole[codes]].index[0]}, the {kind} is missing.")
    labels = np.array(names, float).astype(np.int64) if whole.all() else np.array(names)
    distinct, places = np.unique(labels, return_inverse=True)
    return distinct, places.astype(codes.dtype)[codes]


def _joined(left: Any, right: Any) -> Any:
    lefts, rights = left.cat.categories, right.cat.categories
    pairs = (left.cat.codes.astype(int) * len(rights) + right.cat.codes).astype("category").cat
    return pairs.rename_categories(lambda n: f"{lefts[n // len(rights)]}/{rights[n % len(rights)]}")


def _is_whole(name: str) -> bool:
    return bool(_PLAIN_NUMBER.fullmatch(name)) and float(name).is_integer()
