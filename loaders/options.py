"""The keyword options that all datasets accept, and the reader that they select."""

import os
from collections.abc import Callable, Collection
from functools import partial
from numbers import Real
from typing import TYPE_CHECKING, Literal, TypedDict

from real4d_hf.format.camera_files import CameraConvention
from real4d_hf.format.layout import (
    Split,
)
from real4d_hf.loaders.augmentation import Augment
from real4d_hf.loaders.reader import FrameReader

if TYPE_CHECKING:
    from real4d_hf.loaders.new_views import NewViews
    from real4d_hf.splats.devices import DeviceName


class DatasetOptions(TypedDict, total=False):
    """The keyword arguments that all datasets accept. See `docs/loading.md`."""

    split: Split | Literal["all"] | None  # by default "train"
    include_unverified: bool  # keeps trajectories whose depth an earlier release never verified
    subsets: Collection[str] | None
    scenes: Collection[str] | None  # each "scene" or "subset/scene"
    trajectories: Collection[str] | None
    cameras: Collection[str] | None  # selects trajectories whose two endpoints are both listed
    frames: range | None  # one-based: `range(1, 11)` is the first ten frames
    min_valid: float | None  # the minimum fraction of valid depth in each frame of a sample
    min_confidence: float | None  # invalidates depth of lower confidence; with `render`, 0 is dense
    modalities: Collection[str] | None  # by default image and depth
    uint8: bool
    augment: Augment | None
    render: bool  # renders from each scene's splats instead of reading stored frames
    new_views: "NewViews | None"  # with `render`: novel cameras in every epoch
    cache_bytes: int | None  # with `render`: the limit of each process's scene cache
    device: "DeviceName | None"  # with `render`: "cuda" gives GPU tensors, and needs num_workers=0
    ignore_edits: bool  # with `render`: renders scenes whose accepted edits the splats lack
    seed: int
    camera_convention: CameraConvention | None


def open_reader(root: str | os.PathLike[str], options: DatasetOptions) -> FrameReader:
    create_reader: Callable[..., FrameReader] = FrameReader
    if options.get("render"):
        # The imports are deferred because the rasterizer is slow to load.
        from real4d_hf.loaders.new_views import check_new_views
        from real4d_hf.loaders.renderer import FrameRenderer

        check_new_views(options.get("new_views"), options.get("min_valid"))
        cache_bytes, device = options.get("cache_bytes"), options.get("device") or "cpu"
        ignore_edits = options.get("ignore_edits", False)
        create_reader = partial(
            FrameRenderer, cache_bytes=cache_bytes, device=device, ignore_edits=ignore_edits
        )
    else:
        for name in ("new_views", "cache_bytes", "device"):
            if options.get(name) is not None:
                raise ValueError(f"{name} requires render=True")
    return create_reader(
        root,
        modalities=options.get("modalities"),
        min_confidence=options.get("min_confidence"),
        uint8=options.get("uint8", False),
        camera_convention=options.get("camera_convention"),
    )


def validate_frames(frames: range | None) -> range | None:
    if frames is None or (isinstance(frames, range) and min(frames.start, frames.step) >= 1):
        return frames
    raise ValueError(f"frames must be an increasing range of one-based numbers, not {frames!r}")


def validate_fraction(name: str, value: object) -> float:
    """Return the `value` of the option `name` as a fraction. None becomes 0."""
    if value is None:
        return 0
    if not isinstance(value, bool) and isinstance(value, Real) and 0 <= float(value) <= 1:
        return float(value)
    raise ValueError(f"{name} must be a fraction from 0 to 1, not {value!r}")
