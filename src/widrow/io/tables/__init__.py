"""Tables as exported by instruments and spreadsheets.

Reading: `text` yields lines, `layout` locates the numeric block, and `scanner` parses it, through `rows`.
`reader` returns the result as a recording, and `dataframe` as columns of text or numbers.
Writing: `rewriter` replaces cells in a copy of the input table, and `writer` creates a new table.
Workbooks and Parquet files enter through `containers`.
"""

from widrow.io.tables.reader import TableReader as open_file
from widrow.io.tables.writer import write_blocks

__all__ = ["open_file", "write_blocks"]
