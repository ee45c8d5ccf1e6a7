"""A text file's lines."""

import gzip
import io
import json
import logging
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

logger = logging.getLogger(__name__)

MAX_LINE = 1 << 26  # characters
_NOT_UTF8 = re.compile("[\udc80-\udcff]")
# Western text has accents among plain letters. A run of high bytes is another script, and five bytes are unassigned.
_NOT_WESTERN = re.compile(b"[\x80-\xff]{4}|[\xc0-\xff]{3}|[\x81\x8d\x8f\x90\x9d]")


def read_lines(path: Path, limit: int = MAX_LINE) -> Iterator[str]:
    """Unicode, or Excel's Windows-1252. charset_normalizer would misread some valid UTF-8, such as "€5"."""
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rb") as file:
            if (head := file.peek(4)).startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"PAR1", b"```")):
                raise ValueError(f"{path} is a workbook, Parquet or a Markdown code block. Save it as plain text.")
            text, noted = io.TextIOWrapper(file, json.detect_encoding(head), "surrogateescape"), ""
            for number, line in enumerate(iter(lambda: text.readline(limit + 1), ""), 1):
                if len(line) > limit:
                    raise ValueError(f"{path}, line {number}: longer than the limit of {limit} characters.")
                if not line.isascii() and _NOT_UTF8.search(line):
                    if _NOT_WESTERN.search(raw := line.encode(errors="surrogateescape")):
                        raise ValueError(f"{path}, line {number}: neither UTF-8 nor Windows-1252. Save it as UTF-8.")
                    line = raw.decode("cp1252")
                    if not noted:
                        logger.warning(
                            "%s, line %d is read as Windows-1252: %.80r", path, number, noted := line.strip()
                        )
                yield line.removeprefix("\ufeff")  # where files were joined
    except (OSError, EOFError, zlib.error, UnicodeError) as error:
        raise ValueError(f"{path} cannot be read: {error}") from error
