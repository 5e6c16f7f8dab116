"""Which format a file has, and the reader for each."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import cast

from plait.errors import InputError
from plait.pipelines.data.readers.batch import Batch, batched
from plait.pipelines.data.readers.columnar import read_arrow, read_parquet
from plait.pipelines.data.readers.conll import read_conll
from plait.pipelines.data.readers.delimited import read_delimited
from plait.pipelines.data.readers.json_rows import read_json
from plait.pipelines.data.readers.remote import DataFile, answer_for, path_of
from plait.pipelines.data.readers.rows import Format, Reading, chosen_cells, fold
from plait.pipelines.data.readers.text import COMPRESSED, read_lines, read_text

FORMATS: dict[str, Format] = {
    **dict.fromkeys([".txt", ".text", ".md", ".raw"], "text"),
    **dict.fromkeys([".json", ".jsonl", ".jsonlines", ".ndjson"], "json"),
    **dict.fromkeys([".tsv", ".tab"], "tsv"),
    **dict.fromkeys([".arrow", ".feather"], "arrow"),
    **dict.fromkeys([".conll", ".conllu", ".iob", ".iob2", ".bio"], "conll"),
    ".csv": "csv",
    ".parquet": "parquet",
}
_NOT_READ = {
    "a spreadsheet": ".xlsx .xlsm .xlsb .xls .ods .numbers",
    "an archive": ".zip .tar .tgz .7z .rar .lz4",
    "a formatted document": ".pdf .doc .docx .odt .rtf .epub",
    "a pickle": ".pkl .pickle .pt .pth .joblib",
    "a database": ".db .sqlite .sqlite3 .duckdb",
    "a binary data file": ".npy .npz .h5 .hdf5 .mat .orc .avro .tfrecord .sav .dta .rds",
}


def read_batches(file: DataFile, format: Format, reading: Reading) -> Iterator[Batch]:
    """One file's rows, in the columns that `reading` wants. It holds a few batches at most."""
    if reading.verbatim and format in ("lines", "conll"):  # They have no header to find.
        reading = replace(reading, wanted={})
    match format:
        case "json":
            return read_json(file, reading)
        case "parquet":
            return read_parquet(file, reading)
        case "arrow":
            return read_arrow(file, reading)
        case "conll":
            return read_conll(file, reading)
        case "lines":
            rows = chosen_cells(_lines(file, reading), reading.wanted, f"{file}:")
            return batched(rows, f"{file}:", typed=False)
    return read_delimited(file, reading, "," if format == "csv" else "\t")


def suffix_of(file: DataFile) -> str:
    """That of its format, before any of its compression."""
    path = path_of(file)
    return (path.with_suffix("") if path.suffix.lower() in COMPRESSED else path).suffix.lower()


def format_of(file: DataFile, reading: Reading) -> Format:
    if reading.dialect.format:
        return reading.dialect.format
    suffix = suffix_of(file)
    for kind, suffixes in _NOT_READ.items():
        if suffix in suffixes.split():
            raise InputError(
                f"is {kind} ({suffix}), a format that Plait does not read",
                place=str(file),
                hint="unpack it, or save it as text, CSV, JSON Lines or Parquet",
            )
    format = FORMATS.get(suffix, "text")
    if format == "conll" and "text" in reading.wanted:  # A text is one line's, and no sentence.
        return "tsv"
    if format != "text" or not reading.wanted:
        return format
    if reading.wanted.get("words") in ("words", 0):  # CoNLL-2003 itself comes as train.txt.
        return "conll"
    # Spreadsheets save tables as .txt too, and asking for columns says that this is one.
    # But `text` is also what a document's only column is called.
    if dict(reading.wanted) != {"text": "text"}:
        return "tsv"
    encoding = reading.dialect.encoding
    found = answer_for(["format", encoding], [file], lambda: _format_by_top(file, encoding))
    return cast(Format, found)


def _format_by_top(file: DataFile, encoding: str | None) -> Format:
    top = next(read_text(file, encoding), "")[:2000].split("\n")[:5]
    if re.match(r'\[?\{(".*)?"text" *:', top[0]):
        return "json"
    headings = [re.split("[,;|]", top[0]), *(line.strip().split("\t") for line in top)]
    names = ([fold(cell.strip('" ')) for cell in cells] for cells in headings if len(cells) > 1)
    return "tsv" if any("text" in row for row in names) else "text"


def _lines(file: DataFile, reading: Reading) -> Iterator[tuple[int, dict[str, str]]]:
    blank = 0
    for number, line in enumerate(read_lines(file, reading.dialect.encoding), 1):
        if line.strip():
            yield number, {"text": line.removesuffix("\n")}
        else:
            blank += 1
    if blank:
        reading.note(f"{file}: skipped {blank:,} blank line(s)")
