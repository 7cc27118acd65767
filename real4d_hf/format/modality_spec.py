"""The classes that specify a modality. Their instances are registered in `modalities`.

The subclass gives the scope: `SceneModalitySpec` is stored per scene, `FrameModalitySpec` per
frame, and `StandaloneFileSpec` per trajectory. Paths are relative to the dataset root.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from real4d_hf.core.arrays import F32, U8, U16, Array, Bool, Size
from real4d_hf.format.codecs import check_image_size
from real4d_hf.format.layout import (
    CHECKSUM_DIRECTORY,
    SHARD_DIRECTORY,
    Trajectory,
    get_frame_numbers,
)
from real4d_hf.geometry.cameras import CameraTrack
from real4d_hf.geometry.motion import PinholeCamera, PointTracks
from real4d_hf.geometry.windows import CropWindow

if TYPE_CHECKING:
    from torch import Tensor

type Decoder[Result] = Callable[[bytes, str], Result]
"""A decoder takes a file's bytes, and its path for error messages."""


class FrameArrays(NamedTuple):
    """The rendered arrays from which all files of one frame are derived."""

    image: U8  # (H, W, 3) RGB
    depth_mm: U16  # (H, W)
    depth_range_mm: tuple[int, int]  # limits of the scene's depth color map
    scene_flow: F32 | None = None  # (H, W, 3) as in `geometry.motion`
    visible: Bool | None = None  # (N,) visibility of the scene's tracks
    camera: PinholeCamera | None = None  # set by the writer
    packed_confidence: U8 | None = None  # (H, W) as in `format.confidence`


class StoredFile(NamedTuple):
    """An encoded frame file whose header matches the image size of its camera."""

    data: bytes
    path: str  # for error messages
    size: Size


class FrameCodec(NamedTuple):
    encode: Callable[[Array], bytes]
    decode: Decoder[Array]
    read_size: Decoder[Size]
    """Parses only the header."""
    decode_fast: Decoder[Array]
    """The fastest decoder that detects all corruption. It may return a smaller array."""


@dataclass(frozen=True, kw_only=True)
class SampleField:
    """The functions that load a modality into PyTorch samples."""

    name: str
    load: Callable[[Sequence[StoredFile], Sequence[CropWindow], bool], dict[str, Array]]
    """Returns (S, ...) arrays by sample key for S files. The flag selects uint8 output."""
    flip: Callable[["Tensor"], "Tensor"]
    """Mirrors any of those arrays horizontally."""
    create_invalid: Callable[[int, Size], dict[str, Array]] | None = None
    """Returns all-invalid arrays for S frames of a scene that lacks the modality."""
    is_default: bool = True
    """If false, samples have the modality only on request, even if it is a default modality."""


@dataclass(frozen=True, kw_only=True, eq=False)
class ModalitySpec:
    """The properties of a modality that the writer, packs, Hub, validator and loaders use."""

    name: str
    """The modality's name, which is also its directory in a scene."""
    is_base: bool = False
    """A scene without a manifest is expected to have the base modalities."""
    is_default: bool = True
    """A default modality is written and loaded without being requested."""
    dependencies: tuple["ModalitySpec", ...] = ()
    """The modality cannot be used without these."""
    private_reason: str | None = None
    """If set, this says why the modality is uploaded only with `--include`."""
    is_captured: bool = False
    """A captured modality is copied from the capture before the rendered files are written."""
    requires_motion: bool = False
    """If true, rendering needs splats that store motion."""
    requires_confidence: bool = False
    """If true, rendering needs splats that store confidence."""

    @property
    def is_private(self) -> bool:
        return self.private_reason is not None

    @property
    def source_command(self) -> str:
        """Return the `real4d` command that adds the modality to an existing scene."""
        return "generate" if self.is_captured else "render"


@dataclass(frozen=True, kw_only=True, eq=False)
class SceneModalitySpec(ModalitySpec):
    """A modality with one file per scene, which a pack stores unchanged."""

    file_name: str
    max_bytes: int

    def get_path(self, scene_path: str) -> str:
        return f"{scene_path}/{self.name}/{self.file_name}"

    def get_checksums_path(self, scene_path: str) -> str:
        return f"{scene_path}/{CHECKSUM_DIRECTORY}/{self.name}.sha256"

    def list_paths(self, scene_path: str) -> list[str]:
        """Return the paths in write order, so that the file never exists without its checksum."""
        return [self.get_checksums_path(scene_path), self.get_path(scene_path)]


@dataclass(frozen=True, kw_only=True, eq=False)
class TrajectoryModalitySpec(ModalitySpec, ABC):
    """A modality with separate files for each trajectory."""

    required_modality: ModalitySpec | None = None
    """If set, a scene has these files only if it also has that modality."""
    is_static_only: bool = False
    """If true, only the static trajectories `cam{a}_{a}` have these files."""

    def has_files_for(self, trajectory: Trajectory) -> bool:
        return not (self.is_static_only and trajectory.is_moving)

    @abstractmethod
    def get_directory(self, trajectory: Trajectory) -> str: ...

    @abstractmethod
    def list_file_names(self, trajectory: Trajectory, frame_count: int) -> list[str]:
        """Return the names of the files of `trajectory` in `get_directory(trajectory)`."""

    @abstractmethod
    def get_path(self, trajectory: Trajectory, index: int) -> str:
        """Return the path of the file at the zero-based `index` in `list_file_names`."""

    def list_paths(self, trajectory: Trajectory, frame_count: int) -> list[str]:
        prefix = f"{self.get_directory(trajectory)}/"
        return list(map(prefix.__add__, self.list_file_names(trajectory, frame_count)))


@dataclass(frozen=True, kw_only=True, eq=False)
class FrameModalitySpec(TrajectoryModalitySpec):
    """A modality with one file per frame, which a pack embeds in a Parquet shard."""

    suffix: str
    codec: FrameCodec
    derive: Callable[[FrameArrays], Array] | None
    """Returns the array to encode. It is None exactly if `is_captured` is true."""
    preview_source: "FrameModalitySpec | None" = None
    """If set, this modality visualizes that one, and is derived again when that one is edited."""
    column: str
    """The modality's name in Parquet rows, `Frame.pictures` and `FrameArrays`."""
    shard_directory: str = SHARD_DIRECTORY
    """Any value but `SHARD_DIRECTORY` is also the name of a separate `load_dataset` config."""
    resize: Callable[[StoredFile, CropWindow], Array] | None = None
    """If this is None, a resized pack omits the modality."""
    sample: SampleField | None = None
    describe_blank: Callable[[Array], str | None] = lambda _: None
    """Returns an error cause if a decoded array has no content."""
    mask_key: str | None = None
    """If set, the files embed a mask of the captured pixels, which is loaded under this key."""
    mask_decoder: Decoder[Bool] | None = None

    def get_directory(self, trajectory: Trajectory) -> str:
        return f"{trajectory.scene_path}/{self.name}/{trajectory.name}"

    def list_file_names(self, trajectory: Trajectory, frame_count: int) -> list[str]:
        return list(map(trajectory.name.__add__, _list_frame_suffixes(self.suffix, frame_count)))

    def get_path(self, trajectory: Trajectory, index: int) -> str:
        suffix = _format_frame_suffix(self.suffix, index + 1)
        return f"{self.get_directory(trajectory)}/{trajectory.name}{suffix}"

    def get_shard_path(self, trajectory: Trajectory) -> str:
        return f"{trajectory.scene_path}/{self.shard_directory}/{trajectory.name}.parquet"

    @property
    def is_in_default_config(self) -> bool:
        return self.shard_directory == SHARD_DIRECTORY

    @property
    def is_preview(self) -> bool:
        return self.preview_source is not None

    @property
    def table_name(self) -> str:
        """Return the name of the modality's index table, for one that is indexed separately."""
        return f"{self.name}.parquet"

    def check_file(self, data: bytes, path: str, size: Size) -> StoredFile:
        """Return `data` as a `StoredFile` after checking that its header declares `size`."""
        check_image_size(self.codec.read_size(data, path), size, path)
        return StoredFile(data, path, size)

    def decode_file(self, file: StoredFile) -> Array:
        return self.codec.decode(file.data, file.path)

    def decode_mask(self, file: StoredFile) -> Bool:
        """Return the (H, W) mask that `file` embeds, or all true if the modality has none."""
        if self.mask_decoder is None:
            return np.ones(file.size, bool)
        return self.mask_decoder(file.data, file.path)


@dataclass(frozen=True, kw_only=True, eq=False)
class StandaloneFileSpec(TrajectoryModalitySpec, ABC):
    """Per-trajectory files that share one directory, and that a pack stores unchanged."""

    def get_directory(self, trajectory: Trajectory) -> str:
        return f"{trajectory.scene_path}/{self.name}"

    def get_path(self, trajectory: Trajectory, index: int = 0) -> str:
        return self.list_paths(trajectory, 0)[index]


@dataclass(frozen=True, kw_only=True, eq=False)
class VideoSpec(StandaloneFileSpec):
    sources: Mapping[str, FrameModalitySpec]
    """The modality that supplies each video's frames, by the video's label."""
    options: Mapping[str, str] = field(default_factory=dict)
    """Overrides of the default x264 options."""

    def list_file_names(self, trajectory: Trajectory, frame_count: int = 0) -> list[str]:
        return [f"{trajectory.name}_{label}.mp4" for label in self.sources]


@dataclass(frozen=True, kw_only=True, eq=False)
class TrajectoryFileSpec(StandaloneFileSpec):
    suffix: str
    column: str
    """The column of the modality's config that holds the file's path."""
    encode: Callable[[PointTracks, Bool], bytes]
    """Encodes the scene's tracks with their (T, N) visibility in the trajectory."""
    check: Callable[[bytes, str, int], object]
    """Raises an error if the file (bytes, path, expected frame count) is invalid."""
    resize: Callable[[bytes, str, CameraTrack], bytes]
    """Returns the file (bytes, path) adapted to the cameras of a resized pack."""

    def list_file_names(self, trajectory: Trajectory, frame_count: int = 0) -> list[str]:
        return [trajectory.name + self.suffix]


def _format_frame_suffix(suffix: str, frame: int) -> str:
    return f"_{frame:06d}{suffix}"


@lru_cache(maxsize=8)
def _list_frame_suffixes(suffix: str, frame_count: int) -> list[str]:
    return [_format_frame_suffix(suffix, frame) for frame in get_frame_numbers(frame_count)]
