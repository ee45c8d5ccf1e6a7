"""CSV and TSV, as people and spreadsheets save them. Every cell stays text."""

import csv
import logging
import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from recipes.data.header import find_header
from recipes.data.text import MAX_LINE, read_lines
from recipes.problems import Findings

logger = logging.getLogger(__name__)

_HEADER_WITHIN = 100  # lines
_CLEAR_PER_DOUBTFUL = 5  # this many plainly multi-line cells excuse one that could be rows joined by a stray quote
_TOTAL = re.compile(r"(grand )?totals?:?", re.IGNORECASE)
_MARKDOWN_RULE = re.compile(r"\|? *:?-{3,}:? *(\| *:?-{3,}:? *)*\|?\s*")


def read_delimited(path: Path, prompt_column: str, encoding: str | None) -> Iterator[tuple[int, dict[str, str]]]:
    """Yields each row with the number of the line that it starts on.

    The header is the row that names `prompt_column`.
    """
    csv.field_size_limit(MAX_LINE)
    lines = read_lines(path, encoding)
    head = list(islice(lines, _HEADER_WITHIN))
    delimiter, start = find_header(path, head, prompt_column)
    if delimiter == "|" and any(map(_MARKDOWN_RULE.fullmatch, head[start + 1 : start + 2])):
        raise ValueError(f"{path} is a Markdown table. Save it as CSV.")
    if any(line.strip() for line in head[:start]):
        logger.warning("%s: the header is on line %d. What is above it is skipped.", path, start + 1)
    quoting = csv.QUOTE_NONE if delimiter == "\t" and _quotes_are_text(path, encoding, start) else csv.QUOTE_MINIMAL
    rows = _split(path, chain(head[start:], lines), start + 1, delimiter, quoting)
    number, header = next(rows, (0, []))
    header = [cell.strip() for cell in header]
    while header and not header[-1]:
        header.pop()
    names = _names(f"{path}, line {number}", header)

    problems = Findings()
    last = [""]
    for number, cells in rows:
        if len(cells) < len(names) or any(cells[len(names) :]):
            problems.add_row(
                f"{path}, line {number}: {len(cells)} cells, but the header has {len(names)}. "
                f"Put a cell in double quotes if it holds {delimiter!r} or a line break."
            )
        elif cells == header and len(names) > 1:
            problems.add_row(f"{path}, line {number}: the header again, as where two files were joined. Remove it.")
        else:
            yield number, dict(zip(names, last := cells, strict=False))
    if _TOTAL.fullmatch(last[0]):
        problems.append(f"{path}, line {number}: {last[0]!r} looks like a row of totals, not data. Remove it.")
    problems.raise_any()


def _quotes_are_text(path: Path, encoding: str | None, start: int) -> bool:
    """Returns whether the quotes in a TSV file are plain characters.

    Spreadsheets quote its cells as in CSV, but many programs do not.
    """

    def lines() -> Iterator[str]:
        return islice(read_lines(path, encoding), start, None)

    try:
        deque(csv.reader(lines(), delimiter="\t", skipinitialspace=True, strict=True), 0)
    except csv.Error as error:
        if len({line.count("\t") for line in lines() if line.strip()} - {0}) == 1:
            logger.warning("%s: quotes are read as text, since they do not enclose cells (%r).", path, str(error))
            return True
    return False


def _split(
    path: Path, lines: Iterable[str], number: int, delimiter: str, quoting: Any
) -> Iterator[tuple[int, list[str]]]:
    """Yields each non-blank row with its line number. Spaces around a cell are kept only inside quotes.

    A stray quote at the start of a cell swallows every row up to the next quote that ends one, and the result is valid
    CSV. So a cell is refused if its lines could be rows, unless the file has many other cells of several lines.
    """
    source: list[str] = []
    clear, doubtful = 0, []

    def remembered() -> Iterator[str]:
        for line in lines:
            source.append(line)
            yield line

    try:
        for cells in csv.reader(remembered(), delimiter=delimiter, quoting=quoting, skipinitialspace=True, strict=True):
            raw = "".join(source)
            if len(source) > 1:
                swallowing = _cell_of_rows(cells, raw, delimiter)
                if swallowing is None:
                    clear += 1
                elif delimiter == "\t" or _is_between_ditto_marks(swallowing, delimiter):
                    raise _stray_quote(path, number, len(source))
                else:
                    doubtful.append((number, len(source)))
            if any(map(str.strip, cells)):
                yield number, [bare if (bare := c.strip()) == c or _quoted(c) not in raw else c for c in cells]
            number += len(source)
            source.clear()
    except csv.Error as error:
        raise ValueError(
            f"{path}, line {number}: a quoted cell does not end properly ({error}). "
            'Inside a quoted cell, write a quote as "".'
        ) from error
    if clear < _CLEAR_PER_DOUBTFUL * len(doubtful):
        raise _stray_quote(path, *doubtful[0])


def _cell_of_rows(cells: list[str], raw: str, delimiter: str) -> str | None:
    """Returns the multi-line cell, if any, whose lines would each be a full row if its quotes were removed."""
    are_all_quoted = raw.rstrip() == delimiter.join(map(_quoted, cells))
    for column, cell in enumerate(cells):
        if "\n" not in cell or (are_all_quoted and not _is_between_ditto_marks(cell, delimiter)):
            continue
        lines = (delimiter * column + cell + delimiter * (len(cells) - 1 - column)).split("\n")
        are_rows = all(line.count(delimiter) == len(cells) - 1 for line in lines if line.strip())
        if are_rows and delimiter in cell and not _is_punctuation(cell, raw, delimiter):
            return cell
    return None


def _is_punctuation(cell: str, raw: str, delimiter: str) -> bool:
    """True if each separator in the cell is written as in a sentence or a number, and unlike those around it."""
    if delimiter == "\t" or f"{delimiter} {_quoted(cell)}" in raw or f"{_quoted(cell)}{delimiter} " in raw:
        return False
    mark = re.escape(delimiter)
    pattern = rf"(?<=\S){mark}(?= +\S)"
    if not cell[-1].isdigit() and not _is_between_ditto_marks(cell, delimiter):  # as in `12"`, whose quote means inches
        pattern += rf"|(?<=\S){mark}(?=\s)|(?<=\d){mark}(?=\d{{3}}\b)"
    return len(re.findall(pattern, cell)) == cell.count(delimiter)


def _is_between_ditto_marks(cell: str, delimiter: str) -> bool:
    """True if the quote at each end would be a cell of its own."""
    bare = cell.strip(" ")
    return bare.startswith((delimiter, "\n")) and bare.endswith((delimiter, "\n"))


def _stray_quote(path: Path, number: int, lines: int) -> ValueError:
    return ValueError(
        f"{path}, line {number}: a quoted cell runs over {lines} lines that each look like a row. If its quotes are "
        'ditto marks, inches or a slip, remove them or write each as "" inside a quoted cell. '
        "If it is one cell, put every cell of its row in quotes."
    )


def _quoted(cell: str) -> str:
    return '"' + cell.replace('"', '""') + '"'


def _names(place: str, header: list[str]) -> list[str]:
    """Returns the column names, in lower case unless only their case tells two columns apart."""
    names = [name or f"column_{at}" for at, name in enumerate(header, 1)]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"{place}: the header has two columns named {repeated[0]!r}. Rename one.")
    spellings = Counter(map(str.lower, names))
    return [name.lower() if spellings[name.lower()] == 1 else name for name in names]
