"""Assertions on the rows that `datasets` returns."""

import numpy as np

from real4d_hf import load_frame

_EXACT_COLUMNS = ("image", "depth_mm", "intrinsics", "c2w", "time", "is_metric", "image_name")
_KEY_COLUMNS = ("subset", "scene", "trajectory", "frame")
ROW_COLUMNS = {*_EXACT_COLUMNS, *_KEY_COLUMNS, "valid_depth", "valid_image", "text"}


def get_row_key(row):
    return tuple(row[name] for name in _KEY_COLUMNS)


def assert_rows_match_frames(rows, root, row_count):
    """Assert that `rows` are `row_count` distinct, sorted frames of the dataset at `root`."""
    rows = list(rows)
    for row in rows:
        frame = load_frame(root, f"{row['subset']}/{row['scene']}", row["trajectory"], row["frame"])
        assert set(row) == ROW_COLUMNS
        assert np.asarray(row["depth_mm"]).dtype == np.uint16
        for name in _EXACT_COLUMNS:
            assert np.array_equal(row[name], getattr(frame, name)), name
        for name in ("valid_depth", "valid_image"):
            assert np.array_equal(row[name], getattr(frame, name), equal_nan=True)
        assert (row["text"] or "") == frame.text
    assert list(map(get_row_key, rows)) == sorted(set(map(get_row_key, rows)))
    assert len(rows) == row_count
