"""The motion maps of a sample, derived from its views and the frames around them.

The geometry kernels are imported on first use, because Numba is slow to load.
"""

from collections.abc import Callable, Collection

from real4d_hf.core.arrays import F32, Array
from real4d_hf.format.modalities import DEPTHS, MOTION
from real4d_hf.format.modality_spec import FrameModalitySpec
from real4d_hf.geometry.motion import MotionMaps, SurfaceMap, derive_motion
from real4d_hf.loaders.modalities import BACKWARD_FLOW, OCCLUSION
from real4d_hf.loaders.views import FrameView, ViewArrays, ViewSpan

type ViewLoader = Callable[[list[FrameView], list[FrameModalitySpec]], ViewArrays]


class SampleMotion:
    """Derives the motion of S `spans`. `load_views` is called only for frames not in `loaded`."""

    def __init__(self, spans: list[ViewSpan], loaded: ViewArrays, load_views: ViewLoader) -> None:
        self._spans, self._load_views = spans, load_views
        self._shape = len(spans), *spans[0].view.window.size
        self._surfaces = {
            (span.view.trajectory, span.view.frame): loaded.get_surface(index, span.view.camera)
            for index, span in enumerate(spans)
        }

    def derive_arrays(self, derived_names: Collection[str]) -> dict[str, Array]:
        """Return the (S, ...) arrays of forward motion and of `derived_names`, by sample key."""
        motion = MotionMaps.create_invalid(self._shape)
        for index, (_, view, later) in enumerate(self._spans):
            if later:
                surface = self._compose_surface([view, *later[:-1]])
                derive_motion(surface, later[-1].camera, MotionMaps._make(a[index] for a in motion))
        arrays: dict[str, Array] = motion._asdict()
        if OCCLUSION in derived_names:
            arrays |= self._derive_occlusion(motion)
        if BACKWARD_FLOW in derived_names:
            arrays |= self._derive_backward_flow(motion)
        return arrays

    def _derive_occlusion(self, motion: MotionMaps) -> dict[str, Array]:
        from real4d_hf.geometry.occlusion import OcclusionMaps, derive_occlusion

        maps = OcclusionMaps.create_invalid(self._shape)
        for index, (_, view, later) in enumerate(self._spans):
            if later:
                surface = SurfaceMap(self._load_depth(view), motion.scene_flow[index], view.camera)
                target = self._load_depth(later[-1]), later[-1].camera
                maps.flow_occluded[index], maps.flow_occluded_valid[index] = derive_occlusion(
                    surface, motion.flow_valid[index], *target
                )
        return maps._asdict()

    def _derive_backward_flow(self, motion: MotionMaps) -> dict[str, Array]:
        from real4d_hf.geometry.backward_flow import BackwardFlowMaps, derive_backward_flow

        maps = BackwardFlowMaps.create_invalid(self._shape)
        indices = {(s.view.trajectory, s.view.frame): i for i, s in enumerate(self._spans)}
        for index, (earlier, view, _) in enumerate(self._spans):
            if not earlier:
                continue
            first = earlier[0]
            if (source := indices.get((first.trajectory, first.frame))) is None:
                previous = self._compose_surface(earlier)
            else:  # The sample's forward motion is already composed over the stride.
                depth = self._load_depth(first) * motion.flow_valid[source]
                previous = SurfaceMap(depth, motion.scene_flow[source], first.camera)
            maps.backward_flow[index], maps.backward_flow_valid[index] = derive_backward_flow(
                self._load_depth(view), view.camera, previous
            )
        return maps._asdict()

    def _compose_surface(self, views: list[FrameView]) -> SurfaceMap:
        """Return the surface of the first of `views`, with scene flow to the frame after them."""
        surface = self._load_surface(views[0])
        if len(views) == 1:
            return surface
        from real4d_hf.geometry.flow_composition import compose_scene_flow

        intermediates = map(self._load_surface, views[1:])
        return surface._replace(scene_flow=compose_scene_flow(surface, intermediates))

    def _load_surface(self, view: FrameView) -> SurfaceMap:
        if surface := self._surfaces.get((view.trajectory, view.frame)):
            return surface
        return self._load_views([view], [DEPTHS, MOTION]).get_surface(0, view.camera)

    def _load_depth(self, view: FrameView) -> F32:
        if surface := self._surfaces.get((view.trajectory, view.frame)):
            return surface.depth
        depth: F32 = self._load_views([view], [DEPTHS]).arrays[DEPTHS]["depth"][0]
        return depth
