"""Reads a text file line by line, whatever its encoding, and also if it is gzipped."""

import codecs
import gzip
import io
import json
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

MAX_LINE = 1 << 26  # characters
_BYTE_ORDER_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)

# A file is decoded in blocks, so an error would not know its line. This half of a surrogate pair marks the place.
_UNDECODED = "\udcff"
codecs.register_error("volley.mark", lambda error: (_UNDECODED, error.end))  # type: ignore[attr-defined]


class EncodingError(ValueError):
    """A line's bytes are not text in the encoding that the file is read with."""


def read_lines(path: Path, encoding: str | None = None, limit: int = MAX_LINE) -> Iterator[str]:
    """Yields the lines. The encoding is the one that a byte-order mark names, or else `encoding`, or else UTF-8."""
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rb") as file:
            head = file.peek(4)
            if head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"PAR1", b"```")):
                raise ValueError(f"{path} is a workbook, Parquet or a Markdown code block. Save it as plain text.")
            if not encoding or head.startswith(_BYTE_ORDER_MARKS):
                encoding = json.detect_encoding(head)
            text = io.TextIOWrapper(file, encoding, "volley.mark")
            for number, line in enumerate(iter(lambda: text.readline(limit + 1), ""), 1):
                if len(line) > limit:
                    raise ValueError(f"{path}, line {number}: longer than the limit of {limit} characters.")
                if _UNDECODED in line:
                    raise EncodingError(f"{path}, line {number}: not valid {encoding}. Save the file as UTF-8.")
                yield line.removeprefix("\ufeff")  # where files were joined
    except UnicodeError as error:  # `utf-16` and `utf-32` need their mark
        raise EncodingError(f"{path}, line 1: not valid {encoding} ({error}). Save the file as UTF-8.") from error
    except (OSError, EOFError, zlib.error) as error:
        raise ValueError(f"{path} cannot be read: {error}") from error
