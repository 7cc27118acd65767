"""The `min_confidence` filter of a sample's stored views."""

import numpy as np

from real4d_hf.format.camera_files import round_fraction
from real4d_hf.format.confidence import select_confident_pixels, unpack_arrays
from real4d_hf.format.modalities import CONFIDENCE
from real4d_hf.geometry.windows import resample_nearest
from real4d_hf.loaders.views import FrameView, ViewArrays
from real4d_hf.storage import Storage


def apply_min_confidence(
    storage: Storage, views: list[FrameView], loaded: ViewArrays, min_confidence: float
) -> ViewArrays:
    """Add the confidence of `views` to `loaded`, and invalidate depth below `min_confidence`."""
    windows, valid_depth = [], []
    for view in views:
        file = storage.read_frame_file(
            view.trajectory, CONFIDENCE, view.frame - 1, view.stored_size
        )
        packed = CONFIDENCE.decode_file(file)
        kept_count = np.count_nonzero(select_confident_pixels(packed, min_confidence))
        valid_depth.append(round_fraction(kept_count / packed.size))
        windows.append(resample_nearest(packed, view.window))
    packed = np.stack(windows)
    loaded.arrays[CONFIDENCE] = unpack_arrays(packed)
    loaded.invalidate_depth(select_confident_pixels(packed, min_confidence))
    return loaded._replace(valid_depth=valid_depth)
