"""The motion of one `Frame`. Labels that need an adjacent frame are derived on first use."""

from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Any

from real4d_hf.core.arrays import F32
from real4d_hf.geometry.motion import PinholeCamera, SurfaceMap, derive_motion

if TYPE_CHECKING:  # These modules are imported on first use, because Numba is slow to load.
    from real4d_hf.geometry.backward_flow import BackwardFlowMaps
    from real4d_hf.geometry.occlusion import OcclusionMaps


class FrameMotion:
    """The motion of `surface`. `next_camera` is None in the last frame, and `load_previous_surface`
    in the first."""

    def __init__(
        self,
        surface: SurfaceMap,
        next_camera: PinholeCamera | None,
        load_next_depth: Callable[[PinholeCamera], F32],
        load_previous_surface: Callable[[], SurfaceMap] | None,
    ) -> None:
        self.forward = derive_motion(surface, next_camera)
        # The frame's own camera arrays are public, and may be modified in place.
        self._surface = surface._replace(camera=PinholeCamera(*(a.copy() for a in surface.camera)))
        self._next_camera = next_camera
        self._load_next_depth = load_next_depth
        self._load_previous_surface = load_previous_surface

    @cached_property
    def occlusion(self) -> "OcclusionMaps":
        from real4d_hf.geometry.occlusion import OcclusionMaps, derive_occlusion

        if (camera := self._next_camera) is None:
            return OcclusionMaps.create_invalid(self._surface.depth.shape)
        next_depth = self._load_next_depth(camera)
        return derive_occlusion(self._surface, self.forward.flow_valid, next_depth, camera)

    @cached_property
    def backward(self) -> "BackwardFlowMaps":
        from real4d_hf.geometry.backward_flow import BackwardFlowMaps, derive_backward_flow

        depth, _, camera = self._surface
        if self._load_previous_surface is None:
            return BackwardFlowMaps.create_invalid(depth.shape)
        return derive_backward_flow(depth, camera, self._load_previous_surface())

    def __getstate__(self) -> dict[str, Any]:
        """Return all labels, so that a pickle depends on neither the dataset nor the renderer."""
        return {"forward": self.forward, "occlusion": self.occlusion, "backward": self.backward}
