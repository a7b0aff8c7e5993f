"""EDF, EDF+ and BDF.

New files are created with edfio. It needs the entire file in memory, so the records of an existing file are read and
replaced here, block by block, and all other bytes are copied. The format is that of Kemp et al. (1992), extended to
EDF+ by Kemp and Olivan (2003); BDF is the 24-bit variant.
"""

from widrow.io.edf.reader import EdfReader as open_file
from widrow.io.edf.writer import write_blocks

__all__ = ["open_file", "write_blocks"]
