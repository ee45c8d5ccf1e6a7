"""CSV and TSV, as people and spreadsheets save them. Every cell stays text."""

import csv
import logging
import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from recipes.problems import Findings
from recipes.text import MAX_LINE, read_lines

logger = logging.getLogger(__name__)

_HEADER_WITHIN = 100  # lines
_TOTAL = re.compile(r"(grand )?totals?:?", re.IGNORECASE)
_MARKDOWN_RULE = re.compile(r"\|? *:?-{3,}:? *(\| *:?-{3,}:? *)*\|?\s*")


def read_delimited(path: Path, prompt_column: str) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row, with the line it starts on. The header is the row that names `prompt_column`."""
    csv.field_size_limit(MAX_LINE)
    lines = read_lines(path)
    head = list(islice(lines, _HEADER_WITHIN))
    delimiter, start = _find_header(head, prompt_column, "\t,;|" if ".tsv" in path.name.lower() else ",;\t|")
    if delimiter == "|" and any(map(_MARKDOWN_RULE.fullmatch, head[start + 1 : start + 2])):
        raise ValueError(f"{path} is a Markdown table. Save it as CSV.")
    if any(line.strip() for line in head[:start]):
        logger.warning("%s: the header is on line %d. What is above it is skipped.", path, start + 1)
    quoting = csv.QUOTE_NONE if delimiter == "\t" and _quotes_are_text(path, start) else csv.QUOTE_MINIMAL
    rows = _split(path, chain(head[start:], lines), start + 1, delimiter=delimiter, quoting=quoting)
    number, header = next(rows, (0, []))
    header = [cell.strip() for cell in header]
    while header and not header[-1]:
        header.pop()
    names = _names(f"{path}, line {number}", header)

    problems, last = Findings(), [""]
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


def _find_header(head: list[str], prompt_column: str, delimiters: str) -> tuple[str, int]:
    """The delimiter and the line. Where no line names the column, the first of the usual width, for the error."""
    best, choice = (False, False, 0), (delimiters[0], 0)
    for delimiter in delimiters:
        reader = csv.reader(head, delimiter=delimiter, skipinitialspace=True)
        ends, rows = zip((0, []), *((reader.line_num, cells) for cells in reader), strict=True)
        widths = Counter(len(cells) for cells in rows if len(cells) > 1)
        for at, cells in zip(ends, rows[1:], strict=False):  # a row starts where the one before it ended
            named = [cell.strip().casefold() for cell in cells if cell.strip()]
            found = prompt_column.casefold() in named
            score = found, len(named) > 1, -at if found else widths[len(cells)]
            if score > best:
                best, choice = score, (delimiter, at)
    return choice


def _quotes_are_text(path: Path, start: int) -> bool:
    """Spreadsheets quote the cells of a TSV file as in CSV. Many programs do not, and write a quote like any letter."""
    try:
        deque(csv.reader(islice(read_lines(path), start, None), delimiter="\t", skipinitialspace=True, strict=True), 0)
    except csv.Error as error:
        if len({line.count("\t") for line in islice(read_lines(path), start, None) if line.strip()} - {0}) == 1:
            logger.warning("%s: quotes are read as text, since they do not enclose cells (%r).", path, str(error))
            return True
    return False


def _split(path: Path, lines: Iterable[str], number: int, **dialect: Any) -> Iterator[tuple[int, list[str]]]:
    """The rows that hold anything. Spaces around a cell are kept only inside quotes."""
    source: list[str] = []

    def remembered() -> Iterator[str]:
        for line in lines:
            source.append(line)
            yield line

    try:
        for cells in csv.reader(remembered(), skipinitialspace=True, strict=True, **dialect):
            # A stray quote at the start of a cell swallows every row up to the next that ends with one.
            if source[1:] and {line.count("\t") for line in source if line.strip()} == {len(cells) - 1} != {0}:
                raise csv.Error(f"it runs over {len(source)} lines that each look like a row")
            if any(map(str.strip, cells)):
                raw = "".join(source)
                yield number, [bare if (bare := c.strip()) == c or _quoted(c) not in raw else c for c in cells]
            number += len(source)
            source.clear()
    except csv.Error as error:
        raise ValueError(
            f"{path}, line {number}: a quoted cell does not end properly ({error}). "
            'Inside a quoted cell, write a quote as "".'
        ) from error


def _quoted(cell: str) -> str:
    return '"' + cell.replace('"', '""') + '"'


def _names(place: str, header: list[str]) -> list[str]:
    """In lower case, unless that is all that tells two columns apart."""
    names = [name or f"column_{at}" for at, name in enumerate(header, 1)]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"{place}: the header has two columns named {repeated[0]!r}. Rename one.")
    spellings = Counter(map(str.lower, names))
    return [name.lower() if spellings[name.lower()] == 1 else name for name in names]
