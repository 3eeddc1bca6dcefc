"""From a file to the wanted columns, whatever holds them."""

from replayer.core.errors import InputError
from replayer.traces.cells import Picker, RawTable, Skipped
from replayer.traces.delimited import read_delimited
from replayer.traces.documents import is_document, read_document
from replayer.traces.jsonlines import looks_like_json, read_json_lines
from replayer.traces.sources import Source, in_memory
from replayer.traces.text import as_text, open_bytes


def read_table(source: Source, picker: Picker, skipped: Skipped, sheet: str | None = None) -> RawTable:
    if (data := in_memory(source.path)) is not None:
        from replayer.traces.frames import read_frame

        _refuse_sheet(source, sheet)
        return read_frame(data, source, picker)
    with open_bytes(source) as file:
        if not source.path.is_file():
            raise InputError(f"{source} is a device, not a file. Save the trace to a file first.")
        magic = file.read(4)
        if magic == b"PK\x03\x04":
            from replayer.traces.workbook import read_workbook

            return read_workbook(file, source, picker, skipped, sheet)
        _refuse_sheet(source, sheet)
        if magic == b"PAR1":
            from replayer.traces.parquet import read_parquet

            return read_parquet(file, source, picker, skipped)
        with as_text(file, source) as text:
            head = text.read(65536)
            if not head.strip():
                raise InputError(f"{source} is empty. Check the export.")
            text.seek(0)
            if not looks_like_json(head):
                return read_delimited(text, source, picker, skipped)
            read = read_document if is_document(text, picker) else read_json_lines
            text.seek(0)
            return read(text, source, picker, skipped)


def _refuse_sheet(source: Source, sheet: str | None) -> None:
    if sheet is not None:
        raise InputError(f"{source} is not a workbook, so it has no sheet {sheet!r}. Leave --sheet out.")
