"""Prevent CSV formula injection."""

import re

# A spreadsheet that expects another separator begins a new cell after each of these.
_BEFORE_FORMULA = re.compile(r"""(^|[;\t\r\n])(?=[\s"]*[=+\-@])""")


def escape_csv_formula(cell: str) -> str:
    """Insert an apostrophe wherever a spreadsheet could interpret `cell` as a formula."""
    return _BEFORE_FORMULA.sub(r"\1'", cell)
