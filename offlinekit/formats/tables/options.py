"""What a user may state about a table, beside all that can be stated about arrays."""

from dataclasses import dataclass
from typing import Annotated, Literal

from offlinekit.base.messages import Setting, UsageError
from offlinekit.base.options import Option
from offlinekit.formats.arrays.options import FlatOptions


def _check_encoding(name: str, option: Setting) -> None:
    try:
        "".encode(name)
    except LookupError:
        raise UsageError(option + f" cannot be {name!r}. Try cp1252, gbk or cp932.") from None


@dataclass(frozen=True)
class TableOptions(FlatOptions):
    """How a table was saved.

    Args:
        encoding: Tables: the encoding of text that has no byte-order mark, such as cp1252.
            Default: UTF-8.
        decimal: Tables: the decimal mark. Default: what the numbers show.
        sheet: Workbooks: the sheet to read. Default: each that has columns with known names.
    """

    encoding: Annotated[str | None, Option("NAME", check=_check_encoding)] = None
    decimal: Literal["point", "comma"] | None = None
    sheet: Annotated[str | None, Option("NAME")] = None
