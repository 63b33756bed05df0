"""Scores, questions, compares or exports runs. See `python eval.py --help`."""

import sys

from minicl.cli import main

if __name__ == "__main__":
    sys.exit(main(["eval", *sys.argv[1:]]))
