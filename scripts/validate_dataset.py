#!/usr/bin/env python3
"""Check a Real4D dataset: validate_dataset.py ROOT [--full]. It is `real4d validate`."""

import sys

try:
    from real4d_hf.cli import main
except ImportError:
    sys.exit("This script needs the Real4D toolkit. In a clone of real4d-hf, run: pip install .")

if __name__ == "__main__":
    sys.argv.insert(1, "validate")
    sys.exit(main())
