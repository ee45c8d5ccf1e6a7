"""Opening a text file in whichever encoding it was saved."""

import codecs
import gzip
import logging
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

logger = logging.getLogger(__name__)

MAX_LINE = 1 << 26  # characters
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_UNDECODED = re.compile("[\udc80-\udcff]")
# Western text has accents among plain letters. A run of high bytes is another script, and five bytes are unassigned.
_NOT_WESTERN = re.compile(b"[\x80-\xff]{4}|[\xc0-\xff]{3}|[\x81\x8d\x8f\x90\x9d]")


def read_lines(path: Path, limit: int = MAX_LINE) -> Iterator[str]:
    """The file's lines, each ending in a plain newline. Raises `ValueError` where the encoding would be a guess."""
    try:
        with _open(path, "rt", encoding=_encoding(path)) as file:
            for number, line in enumerate(iter(lambda: file.readline(limit + 1), ""), 1):
                if len(line) > limit:
                    raise ValueError(f"{path}, line {number}: longer than the limit of {limit} characters.")
                if number == 1 and line.startswith("```"):
                    raise ValueError(f"{path}, line 1: a Markdown code fence. Remove it, and the one at the end.")
                yield line.removeprefix("\ufeff")  # also where files were joined
    except (OSError, EOFError, zlib.error, UnicodeError) as error:
        raise ValueError(f"{path} cannot be read: {error}") from error


def _open(path: Path, mode: str, **options: Any) -> IO[Any]:
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    return opener(path, mode, **options)


def _encoding(path: Path) -> str:
    with _open(path, "rb") as file:
        head = file.read(64)
        if marked := next((name for mark, name in _MARKS.items() if head.startswith(mark)), None):
            return marked
        if head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"PAR1")):
            raise ValueError(f"{path} is not text, but a workbook, an archive or Parquet. Save it as CSV or JSONL.")
        if head.count(0) > len(head) // 4:
            return "utf-16-le" if head[1::2].count(0) > head[::2].count(0) else "utf-16-be"
        file.seek(0)
        try:
            for _ in codecs.iterdecode(iter(lambda: file.read(1 << 20), b""), "utf-8"):
                pass
        except UnicodeDecodeError:
            _check_windows_1252(path)
            return "cp1252"
    return "utf-8"


def _check_windows_1252(path: Path) -> None:
    sample = utf8 = None
    with _open(path, "rt", encoding="utf-8", errors="surrogateescape") as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_LINE), ""), 1):
            if line.isascii():
                continue
            if not _UNDECODED.search(line):
                utf8 = utf8 or number
            elif _NOT_WESTERN.search(raw := line.encode(errors="surrogateescape")):
                raise ValueError(f"{path}, line {number}: neither UTF-8 nor Windows-1252. Save the file as UTF-8.")
            elif not sample:
                sample = number, raw.decode("cp1252").strip()[:80]
    assert sample
    if utf8:
        raise ValueError(f"{path}, line {sample[0]}: not UTF-8, though line {utf8} is. Save the whole file as UTF-8.")
    logger.warning("%s is not UTF-8, so it is read as Windows-1252. Line %d reads %r.", path, *sample)
