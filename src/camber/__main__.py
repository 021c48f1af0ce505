"""`python -m camber`, and so `torchrun -m camber`."""

import sys

from camber.cli import main

if __name__ == "__main__":
    sys.exit(main())
