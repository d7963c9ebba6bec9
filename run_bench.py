"""The same as `triton-conv bench`, from a checkout."""

import sys

from triton_conv.cli import main

if __name__ == "__main__":
    sys.exit(main(["bench", *sys.argv[1:]]))
