"""Score, query, compare or export saved runs. See `python eval.py --help`."""

import sys

from minicl.cli import main

if __name__ == "__main__":
    sys.exit(main(["eval", *sys.argv[1:]]))
