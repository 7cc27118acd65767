"""Verify a model's depth and color against the images of its training cameras."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from real4d_hf.core.arrays import F32, U8, Bool
from real4d_hf.core.parallel import map_in_threads
from real4d_hf.generation.capture.frame_cache import CachedView
from real4d_hf.generation.color_fit import compute_squared_errors, fit_color_transform
from real4d_hf.generation.model_renderer import ModelRenderer, ModelRenders
from real4d_hf.generation.stereo.background import compute_temporal_medians
from real4d_hf.generation.stereo.image_motion import compute_change_mask
from real4d_hf.generation.stereo.pixel_cost import build_pixel_inputs
from real4d_hf.generation.stereo.pyramid import invert_depth
from real4d_hf.generation.verification.consistency import (
    LabeledDepthMaps,
    PixelEvidence,
    classify_depth_maps,
)
from real4d_hf.generation.verification.features import BackgroundView, ViewEvidence
from real4d_hf.generation.verification.photometric import CONFIRMED, SURFACE_TOLERANCE
from real4d_hf.generation.verification.planar_regions import (
    confirm_collinear_pixels,
    confirm_enclosed_planes,
    remove_spurious_components,
)

_VIEWS_PER_FRAME = 9
_MIN_COLOR_PSNR, _COLOR_VOTE_RANGE = 26, 3  # in dB
_COLOR_WINDOW = 1 / 32  # of the image width


class VerifiedFrame(NamedTuple):
    """Holds the images and the labeled depth of all training cameras at one frame."""

    frame_index: int
    images: U8  # (V, H, W, 3)
    maps: LabeledDepthMaps
    is_changed: Bool  # (V, H, W) new evidence: color or depth differs from what was tested before
    evidence: list[ViewEvidence]  # of the views that this frame tests


class DepthVerifier:
    """Tests the depth of the background once, and that of the changed pixels at each frame."""

    def __init__(
        self, renderer: ModelRenderer, cameras: Sequence[CachedView], lags: Sequence[int]
    ) -> None:
        """Verify the static Gaussians against the temporal medians of `cameras`.

        `lags` gives the number of frames by which each camera is late.
        """
        self._renderer, self.cameras, self.lags = renderer, cameras, lags
        self._views = views = renderer.views
        medians, occluded, transparent = compute_temporal_medians(cameras, views.size)
        self.medians, self.frequently_occluded = medians, occluded
        depths, renders = renderer.static.depths * ~transparent, renderer.static.images
        self._color_transforms = list(map(fit_color_transform, renders, medians, ~transparent))
        labels, statistics = classify_depth_maps(views, medians, depths * ~occluded, ~occluded)
        labels = remove_spurious_components(views, medians, depths, labels)
        self._tests = tests = PixelEvidence(labels, statistics)
        self._completed_labels = confirm_enclosed_planes(views, medians, depths, labels)
        self._is_enclosed = self._completed_labels != labels
        self._backgrounds = list(map(BackgroundView, medians, depths, occluded))
        build_rig = functools.partial(build_pixel_inputs, views, medians, invert_depth(depths))
        self._rigs = list(map_in_threads(build_rig, range(len(views))))
        static, all_views = ModelRenders(depths, renders), range(len(views))
        frame = self._build_frame(0, medians, static, tests, np.zeros_like(occluded), all_views)
        self._completed_labels = frame.maps.labels
        self.background_frame = frame._replace(is_changed=~occluded)
        self.background = frame.maps

    def verify_frame(self, index: int) -> VerifiedFrame:
        """Test the changed pixels at frame `index`. A large rig tests its views round-robin."""
        results = map_in_threads(lambda view: self._read_view(view, index), range(len(self._views)))
        images, valid, is_changed = map(np.stack, zip(*results, strict=True))
        depths, renders = self._renderer.render_frame(index)
        depths = depths * valid
        is_changed |= np.abs(depths - self.background.depths) >= SURFACE_TOLERANCE * depths
        stride = max(round(len(images) / _VIEWS_PER_FRAME), 1)
        tested_views, masks = range(index % stride, len(images), stride), np.zeros_like(is_changed)
        masks[tested_views] = is_changed[tested_views]
        tests = classify_depth_maps(self._views, images, depths, masks)
        masked = ModelRenders(depths, renders)
        return self._build_frame(index, images, masked, tests, is_changed, tested_views)

    def _read_view(self, view: int, index: int) -> tuple[U8, Bool, Bool]:
        """Return the image of `view` at `index`, and masks of its valid and its changed pixels."""
        camera, median, size = self.cameras[view], self.medians[view], self._views.size
        index += self.lags[view]
        if not (0 <= index < camera.frame_count and camera.present_mask[index]):
            return median, np.zeros(size, bool), np.zeros(size, bool)
        image, valid = camera.read_frame(index, size), ~camera.read_transparency_mask(index, size)
        return image, valid, compute_change_mask(image, median) | self.frequently_occluded[view]

    def _build_frame(
        self,
        index: int,
        images: U8,
        renders: ModelRenders,
        tests: PixelEvidence,
        is_changed: Bool,
        tested_views: range,
    ) -> VerifiedFrame:
        """Merge the `tests` of the `is_changed` pixels of `tested_views` with the background's,
        complete their labels along lines, and compare `renders` with `images`."""
        views, (depths, rendered_images) = self._views, renders
        inverse_depths, evidence = invert_depth(depths), dict[int, ViewEvidence]()

        def complete_view(view: int) -> tuple[U8, F32]:
            image, depth, mask = images[view], depths[view], is_changed[view]
            transform = self._color_transforms[view]
            errors = compute_squared_errors(rendered_images[view], image, transform) * (depth > 0)
            labels = np.where(mask, tests.labels[view], self._completed_labels[view])
            if view in tested_views:
                labels = confirm_collinear_pixels(image, depth, labels)
                merged = self._tests.get_view(view).update_pixels(tests.get_view(view), mask)
                is_enclosed = self._is_enclosed[view] & ~mask
                rig = self._rigs[view]._replace(images=images, inverse_depths=inverse_depths)
                maps = depth, errors, merged, is_enclosed, labels == CONFIRMED
                focal = float(views.intrinsics[view, 0, 0])
                evidence[view] = ViewEvidence(rig, *maps, self._backgrounds[view], focal)
            return labels, compute_color_votes(errors)

        maps = zip(*map_in_threads(complete_view, range(len(views))), strict=True)
        labeled = LabeledDepthMaps(views, depths, *map(np.stack, maps))
        return VerifiedFrame(
            index, images, labeled, is_changed, [evidence[v] for v in tested_views]
        )


def compute_color_votes(squared_errors: F32) -> F32:
    """Return (H, W) votes from -1 to 1, which are 0 where the local PSNR is `_MIN_COLOR_PSNR`."""
    side = round(_COLOR_WINDOW * squared_errors.shape[1]) | 1
    psnr = -10 * np.log10(cv2.blur(squared_errors, (side, side)) + np.float32(1e-6))
    return np.asarray(((psnr - _MIN_COLOR_PSNR) / _COLOR_VOTE_RANGE).clip(-1, 1), np.float32)
