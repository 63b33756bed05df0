"""Train on a sequence of tasks. See `python train.py --help`."""

import sys

from minicl.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
