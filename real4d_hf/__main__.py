import sys

from real4d_hf.cli import main

sys.exit(main())
