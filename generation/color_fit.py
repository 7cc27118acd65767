"""Compare a render with a captured image, apart from the camera's exposure and white balance."""

import cv2
import numpy as np

from real4d_hf.core.arrays import F32, F64, U8, Bool

_SAMPLE_COUNT = 20_000


def fit_color_transform(render: U8, photo: U8, mask: Bool) -> F64:
    """Return the least-squares (3, 4) affine map from `render` to `photo`, within `mask`."""
    indices = np.flatnonzero(mask)
    indices = indices[:: len(indices) // _SAMPLE_COUNT | 1]
    source, target = (image.reshape(-1, 3)[indices].astype(float) for image in (render, photo))
    return np.asarray(np.linalg.lstsq(np.c_[source, np.ones(len(source))], target)[0].T)


def compute_squared_errors(render: U8, photo: U8, transform: F64) -> F32:
    """Return the (H, W) mean squared error of `render` after `transform`, with a peak of 1."""
    residuals = cv2.transform(render.astype(np.float32), transform) - photo
    return np.asarray(cv2.transform(residuals**2, np.full((1, 3), 1 / (3 * 255**2))), np.float32)
