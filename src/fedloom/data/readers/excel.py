"""Excel and OpenDocument workbooks, as tables whose header is yet to be found."""

import io
import zipfile

from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from fedloom.data.readers import limits
from fedloom.data.readers.cells import cell_of
from fedloom.data.readers.table import Table
from fedloom.data.schema.known_names import name_key
from fedloom.errors import FedloomError, quoted_list


def is_workbook(data: bytes) -> bool:
    return data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0"))


def read_sheet(source: str, data: bytes, wanted: str | None) -> Table:
    try:
        if data.startswith(b"PK"):
            with zipfile.ZipFile(io.BytesIO(data)) as archive:
                limits.check_unpacked(sum(member.file_size for member in archive.infolist()), source)
        with CalamineWorkbook.from_filelike(io.BytesIO(data)) as book:
            name = _only_sheet(source, book) if wanted is None else _named_sheet(source, book.sheet_names, wanted)
            sheet = book.get_sheet_by_name(name)
            rows = [tuple(map(_cell, row)) for row in sheet.to_python()]
            top = sheet.start[0] + 1 if sheet.start else 1
    except (CalamineError, zipfile.BadZipFile) as error:
        raise FedloomError(
            f"{source} is an archive or an Office file, but no Excel workbook that can be read ({error}). "
            "Unpack it, remove its password, or save the sheet again as .xlsx or CSV."
        ) from None
    trimmed = [tuple(map(str.strip, row)) for row in rows]
    how: dict[str, object] = {"format": "excel", "sheet": name}
    return Table(source, trimmed, range(top, top + len(rows)), how, untrimmed=lambda: rows, unit="row")


def _cell(value: object) -> str:
    return cell_of(value).replace("\r\n", "\n")


def _only_sheet(source: str, book: CalamineWorkbook) -> str:
    shown = [
        sheet.name
        for sheet in book.sheets_metadata
        if sheet.visible == SheetVisibleEnum.Visible and sheet.typ == SheetTypeEnum.WorkSheet
    ]
    if len(shown) > 1:
        # A cover or a page of notes has no block of several rows and columns.
        sizes = {name: (sheet.height, sheet.width) for name in shown if (sheet := book.get_sheet_by_name(name)).start}
        tallest = max((height for height, _ in sizes.values()), default=0)
        shown = [name for name, (height, width) in sizes.items() if width > 1 or height >= min(tallest, 5)]
    if len(shown) > 1:
        raise FedloomError(f"{source} has rows in the sheets {quoted_list(shown)}. Name one with --sheet.")
    if not shown:
        raise FedloomError(
            f"{source} is empty. Give a workbook with one text a row, or name a hidden sheet with --sheet."
        )
    return shown[0]


def _named_sheet(source: str, names: list[str], wanted: str) -> str:
    numbers = {str(number): name for number, name in enumerate(names, 1)}
    name = (numbers | {name_key(name): name for name in names}).get(name_key(wanted))
    if name is None:
        raise FedloomError(
            f"--sheet is {wanted!r}, but the sheets of {source} are {quoted_list(names, 20)}. Give a name, or its number."
        )
    return name
