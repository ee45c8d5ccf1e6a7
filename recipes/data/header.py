"""Finding the separator and the header of a CSV file, below any title."""

import csv
import re
from collections import Counter
from pathlib import Path

_NAME = re.compile(r"[^\W\d].*(?<!:)")  # unlike `Exported:` or `2024-01-02`, which belong to a title


def find_header(path: Path, head: list[str], prompt_column: str) -> tuple[str, int]:
    """Returns the separator, and the index in `head` of the line that names `prompt_column`.

    If no line names it, the index is that of the first line of the usual width, so that the error lists its cells.
    """
    delimiters = "\t,;|" if ".tsv" in path.name.lower() else ",;\t|"
    best, choice = (False, False, 0), (delimiters[0], 0)
    for delimiter in delimiters:
        rows = _rows(head, delimiter)
        widths = Counter(len(cells) for cells in rows.values() if len(cells) > 1)
        for at, cells in rows.items():
            named = [cell.casefold() for cell in cells if cell]
            found = prompt_column.casefold() in named
            score = found, len(named) > 1, -at if found else widths[len(cells)]
            if score > best:
                best, choice = score, (delimiter, at)
    delimiter, start = choice
    if best[0] and (earlier := _earlier_header(head, delimiter, start)) is not None:
        columns = ", ".join(map(repr, _rows(head, delimiter)[earlier]))
        raise ValueError(
            f"{path} has no column `{prompt_column}`, which holds the prompts (`dataset_prompt_column` names another). "
            f"Its columns are: {columns[:1000]}. If line {start + 1} is the header, remove the rows above it."
        )
    return choice


def _rows(head: list[str], delimiter: str) -> dict[int, list[str]]:
    """Returns each row's cells, keyed by the index of its first line."""
    reader = csv.reader(head, delimiter=delimiter, skipinitialspace=True)
    rows, start = {}, 0
    for cells in reader:
        rows[start] = [cell.strip() for cell in cells]
        start = reader.line_num
    return rows


def _earlier_header(head: list[str], delimiter: str, start: int) -> int | None:
    """Returns the real header's index if the lines above `start` are a table's rows, or None if they are a title."""
    rows = _rows(head, delimiter)
    above = [at for at in rows if at < start]
    written = [at for at in above if any(rows[at])]
    if not written:
        return None
    if len(rows[start]) == 1:  # any line is as wide as this header, but a title is short and has several words
        is_name = re.fullmatch(r"\w+", head[written[0]].strip())
        is_long = len(written) > 1 and written[-2:] == above[-2:]
        return written[0] if is_name or is_long else None

    def is_row(at: int) -> bool:
        cells = rows[at]
        is_sentence = f"{delimiter} " in head[at] and f"{delimiter} " not in head[start]
        is_full = all(cell or not own for cell, own in zip(cells[1:], rows[start][1:], strict=False))
        return len(cells) == len(rows[start]) and sum(map(bool, cells)) > 1 and is_full and not is_sentence

    table = list(filter(is_row, written))
    has_names = any(all(map(_NAME.fullmatch, filter(None, rows[at]))) for at in table)
    return table[0] if has_names or above[-1] in table else None
