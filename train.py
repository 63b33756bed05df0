"""Learns tasks one after another. See `python train.py --help`."""

import sys

from minicl.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
