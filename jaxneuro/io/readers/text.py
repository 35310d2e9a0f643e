"""A table as people save it: find its delimiter, header and decimal mark, and let pandas parse."""

import csv
import io
import re
import unicodedata
import warnings
from mmap import ACCESS_READ, mmap
from pathlib import Path
from typing import Any

import numpy as np

from jaxneuro.data.checks import optional_module
from jaxneuro.data.times import unit_named_by
from jaxneuro.io.readers.names import role_of, words_of

MAX_BYTES = 2e9
_MISSING = ["", "nan", "NaN", "NA", "N/A", "#N/A"]
_ENCODINGS = ["utf-8", "windows-1252", "latin-1"]  # Unless a byte-order mark names another.
_NEWLINE = re.compile(r"\r\n?|\n")
# "#" may also head a column, or start an id such as "#1" or a spreadsheet's error.
_COMMENT = re.compile(r"(?m)^[ \t]*([#%](?![,;\t]|[A-Z/0]+[!?]|N/A|\d+[,;\t]|\d+ +[\d.]+$)|```).*")
_NUMBER = re.compile(r"(?i)[-+−]?[.,]?\d|nan$")
_GROUPED = {".": r"-?[1-9]\d{0,2}([, ]\d{3})+(\.\d*)?", ",": r"-?[1-9]\d{0,2}([. ]\d{3})+(,\d*)?"}


class Text:
    """`names` are blank if there is no header, and `sample` holds the first rows' cells."""

    def __init__(self, path: Path, decimal: str | None, wide: bool | None) -> None:
        if not 0 < (size := path.stat().st_size) <= MAX_BYTES:
            too_large = f"It is larger than the limit of {MAX_BYTES / 1e9:g} GB for tables."
            raise ValueError(too_large if size else "It holds no spike times.")
        with path.open("rb") as file, mmap(file.fileno(), 0, access=ACCESS_READ) as raw:
            text = optional_module("bs4").UnicodeDammit(raw, user_encodings=_ENCODINGS)
        self.path, self.contents = path, text.unicode_markup or ""
        self.is_utf8 = text.original_encoding == "utf-8"
        if "\0" in self.contents:
            raise ValueError("It is not text. Save the table as CSV.")
        lines = _NEWLINE.split(self.contents[: 2**22], 1000)[:1000]
        if not (body := [s for s in lines if re.search(r"\d", s) and not _COMMENT.match(s)]):
            raise ValueError("It holds no spike times.")
        # Titles lie at the top, but only there are all the columns of a wide table filled.
        fullest = max(body, key=lambda line: len(re.findall(r"\d+", line)))
        self.delimiter = _delimiter([fullest] if wide else body[len(body) // 2 :], lines, decimal)
        widths = [len(self._cells(line)) for line in body]
        width = max(widths) if wide else max(reversed(widths), key=widths.count)
        rows = [[] if _COMMENT.match(line) else self._cells(line) for line in lines]
        names, self.start = self._header(lines, rows, width)
        self.has_open_quote = any(line.count('"') % 2 for line in lines[: self.start])
        self.sample = [row for row in rows[self.start :] if any(row)]
        # R heads no column of row names, and some programs end each row with a delimiter.
        spare = [""] * (width - len(names))
        self.names = spare + names if any(row[-1] for row in self.sample) else names + spare
        self.decimal = decimal or self._decimal_mark(rows)

    def frame(self, as_text: Any = ()) -> Any:
        """The rows that hold anything, indexed by line number."""
        pandas, width, head = optional_module("pandas"), len(self.names), self.contents[: 2**22]
        skipped = len(head) - len(_NEWLINE.split(head, self.start or -1)[-1])
        has_comments = any(self.contents.find(mark, skipped) >= 0 for mark in "#%`")
        source: Any = self.path  # pandas reads a plain file on several cores.
        if has_comments or not self.is_utf8 or self.has_open_quote:
            body = io.StringIO(self.contents[skipped:], newline=None).read()
            source = io.StringIO("\n" * self.start + _COMMENT.sub("", body))
        with warnings.catch_warnings(action="ignore", category=pandas.errors.DtypeWarning):
            frame = pandas.read_csv(
                source,
                sep=self.delimiter or r"\s+",
                names=range(max([width, *map(len, self.sample)])),
                skiprows=self.start,
                dtype=dict.fromkeys(as_text, "category"),
                decimal=self.decimal,
                keep_default_na=False,
                na_values=[""],
                skipinitialspace=self.contents.find(" ", skipped) >= 0,  # It takes a third longer.
                skip_blank_lines=False,
                compression=None,
            )
        frame.index += self.start + 1
        if (spare := frame.iloc[:, width:].notna().any(axis=1)).any():
            raise ValueError(f"Line {spare.idxmax()} has more than the others' {width} cells.")
        self._refuse_cut_line(self.start + len(frame))
        return frame.dropna(how="all") if frame[0].hasnans else frame

    def numbers(self, cells: Any, strictly: bool = True) -> np.ndarray:
        """A column as floats. pandas has read a plain one already."""
        if cells.dtype.kind in "iuf":
            return cells.to_numpy(float)
        written = cells.astype("string").fillna("").str.normalize("NFKC").str.strip()
        plain = written.str.replace("−", "-")
        joined = plain.str.replace(rf"[^-\d{self.decimal}]", "", regex=True)
        plain = plain.mask(plain.str.fullmatch(_GROUPED[self.decimal]), joined)
        numbers = optional_module("pandas").to_numeric(plain.str.replace(",", "."), errors="coerce")
        if strictly and (bad := written[numbers.isna() & ~written.isin(_MISSING)]).size:
            raise ValueError(f"On line {bad.index[0]}, {bad.iloc[0][:40]!r} is not a number.")
        return numbers.to_numpy(float, na_value=np.nan)

    def _cells(self, line: str) -> list[str]:
        if self.delimiter is None:  # A unit in brackets belongs to the name before it.
            line = re.sub(r" +(?=[(\[])", "", " ".join(line.split()))
        reader = csv.reader([line], delimiter=self.delimiter or " ", skipinitialspace=True)
        return [unicodedata.normalize("NFKC", cell).strip() for cell in next(reader, [])]

    def _header(self, lines: list[str], rows: list[list[str]], width: int) -> tuple[list[str], int]:
        """The names, and the first line below them. Titles and notes may lie above."""
        numbered = [any(map(_NUMBER.match, row)) for row in rows]
        first = [*numbered, True].index(True)
        worded = [n for n, row in enumerate(rows[:100]) if any(row) and not numbered[n]]
        named = [n for n in worded if len(rows[n]) >= min(width, 2)]
        named = [n for n in named if not _are_units(rows[n])] or named
        found = [n for n in named if _names_times(rows[n])] or [n for n in named if n < first]
        if not found:
            noted = self._cells(lines[first - 1].lstrip("#% ")) if first else []  # As savetxt does.
            return noted if len(noted) == width and _names_times(noted) else [], first
        names, line = rows[found[-1]], found[-1]
        timed = [n for n, name in enumerate(names) if _names_times([name])] or range(len(names))
        below = {n: "".join(rows[line + 1][n : n + 1]) for n in timed} if line + 1 in worded else {}
        if _are_units(list(below.values())):
            names = [f"{name} {below.get(n, '')}".strip(" -") for n, name in enumerate(names)]
            line += 1
        return names, line + 1

    def _decimal_mark(self, rows: list[list[str]]) -> str:
        cells = [(n, c) for n, row in enumerate(rows, 1) for c in row if n > self.start]
        commas = [(n, c) for n, c in cells if re.fullmatch(r"[-−]?[\d. ]+,[\d,.eE+-]+", c)]
        if not all(re.fullmatch(_GROUPED["."], cell) for _, cell in commas):
            return ","
        if not commas or any(re.match(r"-?[\d,]+\.\d|[\d-]+,\d+,", cell) for _, cell in cells):
            return "."
        if self.delimiter != ";":
            (line, cell), hint = commas[0], 'Give decimal="," or ".".'
            raise ValueError(f"On line {line}, {cell!r} has a decimal comma or thousands. {hint}")
        return ","

    def _refuse_cut_line(self, number: int) -> None:
        """An unended last line that breaks a pattern of the twenty above it.

        It has fewer cells or decimals than they all have, or only a stump of its last number.
        """
        *above, last = map(self._cells, _NEWLINE.split(self.contents[-9999:])[-21:])
        if len(above) < 20 or not last or not all(above):
            return
        *sizes, own = ((len(row), len(re.sub(r".*[.,]", "", row[-1]))) for row in (*above, last))
        before = [row[-1] for row in above if row[:-1] == last[:-1] and len(row) == len(last)]
        is_stump = len(before) > 4 and len(last[-1]) < len(before[-1])
        rising = all(map(str.isdecimal, before)) and before == sorted(before, key=int)
        is_stump = is_stump and (rising or before[-1].startswith(last[-1]))
        if len(last) < min(sizes)[0] or own < min(sizes) == max(sizes) or is_stump:
            raise ValueError(
                f"Line {number}, the last, seems to be cut short at {last[-1]!r}. Delete "
                "it, or end it with a newline if it is whole."
            )


def _are_units(cells: list[str]) -> bool:
    """Such as "[ms]" or "-", in a row below the header. "seconds" and "samples" are names."""
    words = words_of(" ".join(cells))
    return any(cells) and all(unit_named_by(word) and len(word) < 5 for word in words)


def _names_times(row: list[str]) -> bool:
    return any(role_of(cell) in ("time", "spikes") and not _are_units([cell]) for cell in row)


def _delimiter(body: list[str], lines: list[str], decimal: str | None) -> str | None:
    """None stands for spaces."""
    for mark in "\t;|":
        if 2 * sum(mark in line for line in body) > len(body):
            return mark
    if 2 * sum("," in re.sub(r'"[^"]*"', "", line) for line in body) > len(body):
        headers = [s for s in lines[:100] if _names_times(re.split(r"[,\s]", s)) and s[0] != "#"]
        may_be_decimals = all(re.fullmatch(r"[^,.]*(\d,\d[^,.]*)?", line) for line in body)
        if not may_be_decimals or decimal == "." or any("," in line for line in headers):
            return ","
        if decimal is None and not headers:
            for line in filter(re.compile(r"\d+,0\d+").fullmatch, body):
                raise ValueError(f'{line!r} could be one number or two. Give decimal="," or ".".')
            return ","
    return None if any(len(line.split()) > 1 for line in body) else "\t"
