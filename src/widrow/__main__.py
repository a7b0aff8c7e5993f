"""`python -m widrow`."""

import sys

from widrow.cli import main

if __name__ == "__main__":
    sys.exit(main())
