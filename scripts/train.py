#!/usr/bin/env python3
"""The same as `tpuframe train`: python scripts/train.py CONFIG [section.key=value ...]"""

import sys

from tpuframe.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
