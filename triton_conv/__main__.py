import sys

from triton_conv.cli import main

sys.exit(main())
