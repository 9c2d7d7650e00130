"""`python -m tpuframe`, the same as the `tpuframe` command."""

import sys

from tpuframe.cli import main

if __name__ == "__main__":
    sys.exit(main())
