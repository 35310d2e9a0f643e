"""The layout of a table as people save it: its delimiter, its header, and where its rows start."""

import csv
import io
import itertools
import re
from pathlib import Path
from typing import NamedTuple

from jaxneuro.data.checks import optional_module
from jaxneuro.data.readers.clocks import unit_named_by
from jaxneuro.data.readers.columns import names_times

MAX_BYTES = 2e9
_NUM_SAMPLED, _MOST_TITLE_LINES, _TAIL_LENGTH = 1000, 100, 50_000
# "#" may also head a column, or start an id such as "#1".
_COMMENT = re.compile(r"^[ \t]*([#%](?![,;\t]|\d+[,;\t]|\d+ +[\d.]+$)|```).*", re.MULTILINE)
_NUMBER = re.compile(r"[-+−]?[.,]?\d|nan$", re.IGNORECASE)


class Text(NamedTuple):
    """Comments are blanked, so lines keep their numbers. No delimiter means spaces."""

    contents: str
    delimiter: str | None
    names: list[str]
    num_skipped: int
    sample: list[list[str]]
    tail: list[list[str]]
    """The last rows, if no newline ends them."""


def read_text(path: Path, decimal: str | None, wide: bool) -> Text:
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"It is larger than the limit of {MAX_BYTES / 1e9:g} GB for tables.")
    encodings = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "cp1252"]
    decoded = optional_module("charset_normalizer").from_path(
        path, cp_isolation=encodings, threshold=1.0
    )
    if (best := decoded.best()) is None or "\0" in (contents := str(best)):
        raise ValueError("It is not text. Save the table as CSV.")
    contents = io.IncrementalNewlineDecoder(None, True).decode(contents.lstrip("\ufeff"), True)
    head = (line[0] for line in re.finditer("^.*$", contents, re.MULTILINE))
    lines = list(itertools.islice(head, _NUM_SAMPLED))
    body = [line for line in lines if re.search(r"\d", line) and not _COMMENT.match(line)]
    if not body:
        raise ValueError("It holds no spike times.")

    # Titles lie at the top, but only there are all the columns of a wide table filled.
    delimiter = _delimiter(body[len(body) // 2 :], lines, decimal)
    widths = [len(_cells(line, delimiter)) for line in body]
    if wide and widths[-1] == 1:
        fullest = max(body, key=lambda line: len(re.findall(r"\d+", line)))
        delimiter = _delimiter([fullest], lines, decimal)
        widths = [len(_cells(line, delimiter)) for line in body]
    rows = [_cells(line, delimiter) for line in map(_uncommented, lines)]
    width = max(widths) if wide else max(reversed(widths), key=widths.count)
    commented = [bool(_COMMENT.match(line)) for line in lines]
    header = _header(rows, commented, width)
    if wide and header is None and _numbers_units(rows[first := lines.index(body[0])], body[1:]):
        header = first
    names, start = ([], 0) if header is None else (rows[header], header + 1)
    if names and start < len(rows) and _gives_units(names, rows[start]):
        pairs = zip(names, rows[start], strict=True)
        names = [f"{name} {unit}" if names_times(name) else name for name, unit in pairs]
        start += 1
    sample = [rows[n] for n in range(start, len(rows)) if any(rows[n]) and not commented[n]]
    # R heads no column of row names, and some programs end each row with a delimiter.
    spare = [""] * (width - len(names))
    names = names + spare if not any(row[-1] for row in sample) else spare + names
    # An open quote in a title would swallow the rows below it.
    if '"' in (titles := "\n".join(lines[:start])):
        contents = contents.replace('"', "", titles.count('"'))
    if any(mark in contents for mark in "#%`"):
        contents = _COMMENT.sub("", contents)
    ending = contents[-_TAIL_LENGTH:].split("\n")[max(start, len(contents) > _TAIL_LENGTH) :]
    tail = [_cells(line, delimiter) for line in ending if line.strip() and ending[-1].strip()]
    return Text(contents, delimiter, names, start, sample, tail)


def _delimiter(body: list[str], lines: list[str], decimal: str | None) -> str | None:
    for mark in "\t;|":
        if 2 * sum(mark in line for line in body) > len(body):
            return mark
    unquoted = [re.sub(r'"[^"]*"', "", line) for line in body]
    # Commas in the rows and none in the header are decimal commas.
    words = [line for line in lines if names_times(line) and not _COMMENT.match(line)]
    numbers = all(re.fullmatch(r"[^,.]*(\d,\d[^,.]*)?", line) for line in body)
    decimal_commas = numbers and (decimal == "," or (words and not any("," in w for w in words)))
    has_header = any("," in line and not _NUMBER.match(line) for line in lines)
    is_open = numbers and decimal is None and not decimal_commas and not has_header
    for line in filter(re.compile(r"\d+,0\d+").fullmatch, body if is_open else ()):
        raise ValueError(f'{line!r} could be one number or two. Give decimal="," or ".".')
    if 2 * sum("," in line for line in unquoted) > len(body) and not decimal_commas:
        return ","
    return None if any(len(line.split()) > 1 for line in body) else "\t"


def _uncommented(line: str) -> str:
    return re.sub(r"^\s*[#%] *", "", line) if _COMMENT.match(line) else line


def _numbers_units(row: list[str], below: list[str]) -> bool:
    """Whether the first row of a wide table is ids: distinct, whole, and unlike the times."""
    ids = [int(cell) for cell in row if cell.isdecimal()]
    if not 1 < len(set(ids)) == sum(map(bool, row)):
        return False
    return ids == [*range(ids[0], ids[0] + len(ids))] or any("." in line for line in below)


def _cells(line: str, delimiter: str | None) -> list[str]:
    if delimiter is None:  # A unit in brackets belongs to the name before it.
        line = re.sub(r" +(?=[(\[])", "", " ".join(line.split()))
    cells = next(csv.reader([line], delimiter=delimiter or " ", skipinitialspace=True), [])
    return [cell.strip() for cell in cells]


def _gives_units(names: list[str], row: list[str]) -> bool:
    """Whether this row, below the header, only says what its columns are measured in."""
    cells = [
        cell.strip("()[]") for name, cell in zip(names, row, strict=False) if names_times(name)
    ]
    units = all(cell == "-" or (cell.isalpha() and unit_named_by(cell)) for cell in cells)
    return bool(cells) and units and len(names) == len(row) and not any(map(_NUMBER.match, row))


def _header(rows: list[list[str]], commented: list[bool], width: int) -> int | None:
    """The line of names. Titles and notes may lie above it, but never a row of spikes."""

    def is_words(row: list[str]) -> bool:
        filled = [cell for cell in row if cell]
        wide_enough = len(filled) >= min(width, 2) or (row[:1] == [""] and len(row) == width)
        return bool(filled) and wide_enough and not any(map(_NUMBER.match, filled))

    def heads_times(line: int, following: int) -> bool:
        cells = zip(rows[line][::-1], rows[following][::-1], strict=False)
        timed = any(names_times(name) and _NUMBER.match(cell) for name, cell in cells)
        return timed or _gives_units(rows[line], rows[following])

    filled = [line for line, row in enumerate(rows) if any(row)]
    candidates = [
        (line, following)
        for line, following in itertools.pairwise(filled[:_MOST_TITLE_LINES])
        if is_words(rows[line]) and any(map(names_times, rows[line]))
        if not commented[line] or (len(rows[line]) == width and ":" not in "".join(rows[line]))
        if not commented[line] or not commented[following]
    ]
    if candidates:
        return next((pair for pair in candidates if heads_times(*pair)), candidates[-1])[0]
    plain = [line for line in filled if not commented[line]]
    above = list(itertools.takewhile(lambda n: not any(map(_NUMBER.match, rows[n])), plain))
    return above[-1] if above and is_words(rows[above[-1]]) else None
