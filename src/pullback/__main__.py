"""`python -m pullback` is the `pullback` command."""

import sys

from pullback._command import main

if __name__ == "__main__":
    sys.exit(main())
