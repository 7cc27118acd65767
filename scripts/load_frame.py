#!/usr/bin/env python3
"""Print one frame of a Real4D dataset."""

import argparse
import sys

try:
    from real4d_hf import Real4DError, load_frame
except ImportError:
    sys.exit("This script needs the Real4D toolkit. In a clone of real4d-hf, run: pip install .")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root")
    parser.add_argument("scene", metavar="subset/scene")
    parser.add_argument("trajectory")
    parser.add_argument("frame", type=int, help="from 1; it is entry frame - 1 of the camera file")
    parser.add_argument("--camera-convention", choices=["3dgs", "w2c", "c2w"])
    try:
        print(load_frame(**vars(parser.parse_args())))
    except Real4DError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
