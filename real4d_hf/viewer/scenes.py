"""Lazy access to the scenes of a release or of processed N3DV data, through one interface."""

from abc import ABC, abstractmethod
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from real4d_hf.core.arrays import F32, U8, U16, Size
from real4d_hf.core.console import escape_unprintable, log_info
from real4d_hf.core.errors import Real4DError
from real4d_hf.core.files import read_bytes
from real4d_hf.format import motion
from real4d_hf.format.camera_files import CameraConvention
from real4d_hf.format.codecs import decode_jpeg
from real4d_hf.format.layout import Trajectory, is_trajectory_name, list_pair_names, parse_endpoints
from real4d_hf.format.manifest import SceneInfo, check_no_edits
from real4d_hf.format.modalities import CONFIDENCE, DEPTHS, IMAGES, MOTION, PHOTOS, TRACKS
from real4d_hf.format.modality_spec import FrameArrays
from real4d_hf.format.processed import Transforms
from real4d_hf.format.sources import RELEASE_FPS
from real4d_hf.geometry.cameras import CameraTrack
from real4d_hf.geometry.motion import PinholeCamera, PointTracks
from real4d_hf.geometry.windows import CropWindow, resample_nearest
from real4d_hf.storage import Storage, open_storage
from real4d_hf.storage.integrity import find_scenes_with_splats, read_splats
from real4d_hf.storage.inventory import list_processed_directories
from real4d_hf.storage.selection import group_by_scene, select_trajectories

if TYPE_CHECKING:
    from real4d_hf.splats.scene import SplatScene

_FRAME_SPECS = IMAGES, DEPTHS, MOTION, PHOTOS, CONFIDENCE  # in the order of `ViewerFrame`
_MAX_PATH_POINTS = 64
_CACHE_SIZE = 2  # splat scenes, and track files


class ViewerFrame(NamedTuple):
    """One frame's camera, and the modalities that the dataset has for it."""

    camera: PinholeCamera
    size: Size
    image: U8 | None  # (H, W, 3) RGB
    depth_mm: U16 | None = None  # (H, W)
    scene_flow: F32 | None = None  # (H, W, 3)
    photo: U8 | None = None  # (H, W, 3)
    packed_confidence: U8 | None = None  # (H, W) as in `format.confidence`

    def colorize_motion(self, window: CropWindow) -> U8 | None:
        """Return the scene flow in `window`, colored as in the motion preview video."""
        if self.scene_flow is None or self.depth_mm is None:
            return None
        depth_mm, flow = (resample_nearest(a, window) for a in (self.depth_mm, self.scene_flow))
        camera = PinholeCamera(window.transform_intrinsics(self.camera.intrinsics), self.camera.c2w)
        no_image = np.empty((0, 0, 3), np.uint8)
        return motion.colorize_motion(FrameArrays(no_image, depth_mm, (0, 0), flow, camera=camera))


def render_splats(
    splats: "SplatScene", camera: PinholeCamera, size: Size, index: int
) -> ViewerFrame:
    frame = splats.render_frame(*camera, size, index, motion=splats.header.track_count is not None)
    arrays = frame.image, frame.depth_mm, frame.scene_flow
    return ViewerFrame(camera, size, *arrays, packed_confidence=frame.packed_confidence)


def find_endpoints(name: str) -> tuple[str, str] | None:
    """Return the start and end cameras of the pair trajectory `name`, or None for other text."""
    return parse_endpoints(name) if is_trajectory_name(name) else None


def get_camera(track: CameraTrack, index: int) -> PinholeCamera:
    return PinholeCamera(track.intrinsics[index], track.c2w[index])


def _gather_cameras(sources: dict[str, tuple[CameraTrack, int]]) -> CameraTrack:
    """Return a track with one camera for each name in `sources`, from a track and an index."""
    names = tuple(sorted(sources))
    intrinsics, c2w = zip(*(get_camera(*sources[name]) for name in names), strict=True)
    size = sources[names[0]][0].size
    return CameraTrack(np.stack(intrinsics), np.stack(c2w), np.zeros(len(names)), names, size)


class SceneSource(ABC):
    """Scenes of named trajectories, whose files are read on demand."""

    trajectory_names: dict[str, list[str]]  # by scene path

    @abstractmethod
    def get_cameras(self, scene: str, name: str) -> CameraTrack: ...

    @abstractmethod
    def load_frame(self, scene: str, name: str, track: CameraTrack, index: int) -> ViewerFrame:
        """Return frame `index` of the trajectory `name`, whose cameras are `track`."""

    @abstractmethod
    def get_rig(self, scene: str) -> CameraTrack:
        """Return the reference cameras of `scene`, with their names in `image_names`."""

    def get_scene_info(self, scene: str) -> SceneInfo | None:
        return None

    def is_metric(self, scene: str) -> bool:
        return False

    def load_tracks(self, scene: str, name: str) -> PointTracks | None:
        return None

    def has_splats(self, scene: str) -> bool:
        return False

    def load_splats(self, scene: str) -> "SplatScene":
        raise Real4DError(scene, "has no splats", "Select a trajectory.")


class _ReleaseSource(SceneSource):
    """A tree or a pack. A scene with only splats lists its supported pairs, rendered on demand."""

    def __init__(self, storage: Storage, ignore_edits: bool) -> None:
        self._storage, self._splat_scenes = storage, find_scenes_with_splats(storage)
        for scene in [] if ignore_edits else sorted(self._splat_scenes):
            try:
                remedy = "Its splats are not rendered, unless you pass --ignore-edits."
                check_no_edits(storage.get_scene_info(scene), scene, remedy)
            except Real4DError as error:
                log_info(escape_unprintable(str(error)))
                self._splat_scenes.remove(scene)
        stored = storage.list_trajectories()
        stored = stored if self._splat_scenes else select_trajectories(stored, storage.root)
        names = {scene: [t.name for t in group] for scene, group in group_by_scene(stored).items()}
        self._splat_only_scenes = self._splat_scenes - set(names)
        for scene in self._splat_only_scenes:
            header = read_splats(storage, scene).header
            supported = header.list_supported_pairs()
            names[scene] = supported or list_pair_names(header.rig, header.frames)
        self.trajectory_names = dict(sorted(names.items()))
        self._load_cached_splats = lru_cache(_CACHE_SIZE)(self._open_splats)
        self._load_cached_tracks = lru_cache(_CACHE_SIZE)(storage.read_tracks)

    def _open_splats(self, scene: str) -> "SplatScene":
        from real4d_hf.splats.devices import choose_device  # PyTorch is slow to import
        from real4d_hf.splats.scene import SplatScene

        return SplatScene(read_splats(self._storage, scene), choose_device("cpu"))

    def has_splats(self, scene: str) -> bool:
        return scene in self._splat_scenes

    def load_splats(self, scene: str) -> "SplatScene":
        return self._load_cached_splats(scene)

    def get_scene_info(self, scene: str) -> SceneInfo | None:
        return self._storage.get_scene_info(scene)

    def is_metric(self, scene: str) -> bool:
        if scene in self._splat_only_scenes and not self.get_scene_info(scene):
            return self.load_splats(scene).header.is_metric
        trajectory = Trajectory.from_scene_path(scene, self.trajectory_names[scene][0])
        return self._storage.is_metric(trajectory)

    def get_cameras(self, scene: str, name: str) -> CameraTrack:
        if scene not in self._splat_only_scenes:
            return self._storage.read_cameras(Trajectory.from_scene_path(scene, name))
        from real4d_hf.splats.paths import build_pair_track

        return build_pair_track(name, self.load_splats(scene).header)

    def load_frame(self, scene: str, name: str, track: CameraTrack, index: int) -> ViewerFrame:
        camera, storage = get_camera(track, index), self._storage
        if scene in self._splat_only_scenes:
            return render_splats(self.load_splats(scene), camera, track.size, index)
        trajectory, specs = Trajectory.from_scene_path(scene, name), _FRAME_SPECS
        arrays = {
            spec: spec.decode_file(storage.read_frame_file(trajectory, spec, index, track.size))
            for spec in specs
            if spec in storage.get_modality_specs(trajectory)
        }
        return ViewerFrame(camera, track.size, *map(arrays.get, specs))

    def load_tracks(self, scene: str, name: str) -> PointTracks | None:
        trajectory = Trajectory.from_scene_path(scene, name)
        is_stored = scene not in self._splat_only_scenes
        if is_stored and TRACKS in self._storage.get_modality_specs(trajectory):
            return self._load_cached_tracks(trajectory).tracks
        if self.has_splats(scene) and self.load_splats(scene).header.track_count is not None:
            return self.load_splats(scene).get_tracks()
        return None

    def get_rig(self, scene: str) -> CameraTrack:
        """Return the endpoints of the pairs in `scene`, or else each trajectory's first camera."""
        sources = {
            camera: (name, index)
            for name in self.trajectory_names[scene]
            if (endpoints := parse_endpoints(name))
            for camera, index in zip(endpoints, (0, -1), strict=True)
        } or {name: (name, 0) for name in self.trajectory_names[scene]}
        return _gather_cameras(
            {camera: (self.get_cameras(scene, name), k) for camera, (name, k) in sources.items()}
        )


class _ProcessedSource(SceneSource):
    """Processed N3DV `directories`, each of which is a scene with one trajectory."""

    def __init__(self, directories: list[Path]) -> None:
        self._transforms = {
            f"{path.parent.name}/{path.name}": Transforms.from_directory(path)
            for path in directories
        }
        self.trajectory_names = {scene: ["frame path"] for scene in self._transforms}

    def get_cameras(self, scene: str, name: str) -> CameraTrack:
        transforms = self._transforms[scene]
        return CameraTrack(
            transforms.get_intrinsics("calibrated"),
            transforms.to_arrays()["extrinsics_c2w"],
            np.arange(len(transforms.samples)) / RELEASE_FPS,
            transforms.camera_names,
            transforms.size,
        )

    def load_frame(self, scene: str, name: str, track: CameraTrack, index: int) -> ViewerFrame:
        path = self._transforms[scene].files[index]
        image = decode_jpeg(read_bytes(path), path)
        return ViewerFrame(get_camera(track, index), track.size, image)

    def get_rig(self, scene: str) -> CameraTrack:
        track = self.get_cameras(scene, "")
        return _gather_cameras({name: (track, k) for k, name in enumerate(track.image_names)})


def open_scene_source(
    root: Path, camera_convention: CameraConvention | None = None, ignore_edits: bool = False
) -> SceneSource:
    """Open the tree, pack or processed N3DV directories at `root`."""
    storage = open_storage(root, camera_convention)
    directories = list_processed_directories(storage)
    return _ProcessedSource(directories) if directories else _ReleaseSource(storage, ignore_edits)


def resolve_scene(source: SceneSource, name: str | None) -> str:
    """Return the path of the scene `name`, given as SCENE or SUBSET/SCENE. None means the first."""
    for scene in source.trajectory_names:
        if name in (None, scene, scene.partition("/")[2]):
            return scene
    remedy = f"Choose from {', '.join(source.trajectory_names)}."
    raise Real4DError(str(name), "no such scene", remedy)


def build_scene_page(source: SceneSource, scene: str) -> str:
    """Return an offline HTML page that plots the rig and trajectories of `scene`."""
    from real4d_hf.format.camera_page import build_camera_page

    rig, paths = source.get_rig(scene), {}
    for name in source.trajectory_names[scene]:
        centers = source.get_cameras(scene, name).c2w[:, :3, 3]
        indices = np.linspace(0, len(centers) - 1, min(len(centers), _MAX_PATH_POINTS)).astype(int)
        paths[name] = centers[indices]
    return build_camera_page(scene, rig.image_names, rig.intrinsics, rig.c2w, rig.size, paths)
