"""The registry of modalities, and queries for the files that they consist of."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from real4d_hf.format import codecs, confidence, images, motion, photos, track_file
from real4d_hf.format.codecs import png, scene_flow
from real4d_hf.format.layout import (
    CAMERA_DIRECTORY,
    CHECKSUM_DIRECTORY,
    OFFSET_DIRECTORY,
    Trajectory,
)
from real4d_hf.format.modality_spec import (
    FrameCodec,
    FrameModalitySpec,
    ModalitySpec,
    SampleField,
    SceneModalitySpec,
    StandaloneFileSpec,
    TrajectoryFileSpec,
    TrajectoryModalitySpec,
    VideoSpec,
)

JPEG = FrameCodec(
    codecs.encode_jpeg, codecs.decode_jpeg, codecs.read_jpeg_size, codecs.decode_jpeg_thumbnail
)
PNG_16 = FrameCodec(
    codecs.encode_depth, codecs.decode_depth, codecs.read_depth_size, codecs.decode_depth
)

IMAGES = FrameModalitySpec(
    name="images",
    is_base=True,
    suffix=".jpg",
    codec=JPEG,
    derive=lambda frame: frame.image,
    column="image",
    resize=images.resize_image,
    sample=SampleField(name="image", load=images.load_images, flip=images.flip_image),
    describe_blank=images.describe_blank_image,
)
DEPTHS = FrameModalitySpec(
    name="depths",
    is_base=True,
    suffix=".jpg.geometric.png",
    codec=PNG_16,
    derive=lambda frame: frame.depth_mm,
    column="depth_mm",
    resize=images.resize_depth,
    sample=SampleField(
        name="depth",
        load=images.load_depths,
        flip=images.flip_image,
        create_invalid=images.create_invalid_depths,
    ),
)
DEPTH_VIS = FrameModalitySpec(
    name="depth_vis",
    is_base=True,
    suffix=".jpg",
    codec=JPEG,
    derive=lambda frame: images.colorize_depth(frame.depth_mm, frame.depth_range_mm),
    preview_source=DEPTHS,
    column="depth_vis",
    shard_directory="previews",
)
CONFIDENCE = FrameModalitySpec(
    name="confidence",
    dependencies=(DEPTHS,),
    requires_confidence=True,
    suffix=".png",
    codec=FrameCodec(
        confidence.encode_confidence,
        confidence.decode_confidence,
        png.read_gray4_size,
        confidence.decode_confidence,
    ),
    derive=confidence.derive_confidence,
    column="confidence",
    shard_directory="confidence",
    resize=confidence.resize_confidence,
    sample=SampleField(
        name="confidence",
        load=confidence.load_confidences,
        flip=images.flip_image,
        is_default=False,
    ),
)
VIDEO = VideoSpec(name="video", is_base=True, sources={"rgb": IMAGES, "depth": DEPTH_VIS})
SPLATS = SceneModalitySpec(
    name="splats",
    private_reason="they can be rendered from any viewpoint",
    file_name="scene.npz",
    max_bytes=2 << 30,
)
MOTION = FrameModalitySpec(
    name="motion",
    is_default=False,
    dependencies=(DEPTHS,),
    requires_motion=True,
    suffix=".png",
    codec=FrameCodec(
        scene_flow.encode_scene_flow,
        scene_flow.decode_scene_flow,
        scene_flow.read_scene_flow_size,
        scene_flow.decode_scene_flow_states,
    ),
    derive=motion.quantize_scene_flow,
    column="scene_flow",
    shard_directory="motion",
    resize=motion.resize_scene_flow,
    sample=SampleField(name="motion", load=motion.load_scene_flows, flip=motion.flip_motion),
)
TRACKS = TrajectoryFileSpec(
    name=MOTION.name,
    requires_motion=True,
    suffix="_tracks.npz",
    column="tracks",
    encode=track_file.encode_visible_tracks,
    check=track_file.decode_tracks,
    resize=track_file.crop_tracks,
)
_MOTION_PREVIEW = replace(DEPTH_VIS, derive=motion.colorize_motion, preview_source=MOTION)
"""The colorized optical flow, which is stored only as a video."""
MOTION_VIDEO = VideoSpec(
    name=VIDEO.name,
    required_modality=MOTION,
    sources={"motion": _MOTION_PREVIEW},
    options={"crf": "31"},
)
PHOTOS = FrameModalitySpec(
    name="photos",
    is_default=False,
    private_reason="they are the captured images themselves",
    is_captured=True,
    is_static_only=True,
    suffix=".jpg",
    codec=JPEG._replace(encode=photos.encode_photo, decode_fast=photos.decode_photo_thumbnail),
    derive=None,
    column="photo",
    shard_directory="photos",
    resize=photos.resize_photo,
    sample=SampleField(name="photo", load=photos.load_photos, flip=images.flip_image),
    mask_key=photos.MASK_KEY,
    mask_decoder=photos.decode_photo_mask,
)

MODALITIES: dict[str, ModalitySpec] = {
    spec.name: spec
    for spec in (IMAGES, DEPTHS, DEPTH_VIS, VIDEO, CONFIDENCE, MOTION, PHOTOS, SPLATS)
}
_AUXILIARY_SPECS = (TRACKS, MOTION_VIDEO)
"""Each specifies additional files of the registered modality with the same name."""


def get_trajectory_specs() -> list[TrajectoryModalitySpec]:
    """Return all specs whose files belong to a trajectory, auxiliary specs included."""
    specs = (*MODALITIES.values(), *_AUXILIARY_SPECS)
    return [spec for spec in specs if isinstance(spec, TrajectoryModalitySpec)]


def select_specs(
    names: Collection[str], trajectory: Trajectory | None = None
) -> list[TrajectoryModalitySpec]:
    """Return the per-trajectory specs for `names` in registry order, restricted to those that
    have files for `trajectory` if it is given."""
    return [
        spec
        for spec in get_trajectory_specs()
        if spec.name in names
        and (trajectory is None or spec.has_files_for(trajectory))
        and (spec.required_modality is None or spec.required_modality.name in names)
    ]


def get_scene_specs(names: Collection[str] | None = None) -> list[SceneModalitySpec]:
    """Return the per-scene specs among `names`, or all of them."""
    specs = (spec for name, spec in MODALITIES.items() if names is None or name in names)
    return [spec for spec in specs if isinstance(spec, SceneModalitySpec)]


def get_frame_specs(
    specs: Iterable[TrajectoryModalitySpec] | None = None,
) -> list[FrameModalitySpec]:
    """Return the per-frame specs among `specs`, or all of them."""
    candidates = get_trajectory_specs() if specs is None else specs
    return [spec for spec in candidates if isinstance(spec, FrameModalitySpec)]


def get_trajectory_file_specs(specs: Iterable[TrajectoryModalitySpec]) -> list[TrajectoryFileSpec]:
    return [spec for spec in specs if isinstance(spec, TrajectoryFileSpec)]


def get_video_specs(specs: Iterable[TrajectoryModalitySpec]) -> list[VideoSpec]:
    return [spec for spec in specs if isinstance(spec, VideoSpec)]


def get_private_specs() -> list[ModalitySpec]:
    """Return the specs that are not uploaded by default, per-scene specs first."""
    return [spec for spec in (*get_scene_specs(), *get_trajectory_specs()) if spec.is_private]


def get_captured_specs(names: Collection[str] | None = None) -> list[FrameModalitySpec]:
    """Return the specs that are copied from the capture, among `names` or all."""
    specs = get_frame_specs(None if names is None else select_specs(names))
    return [spec for spec in specs if spec.is_captured]


def get_rendered_specs(names: Collection[str]) -> list[TrajectoryModalitySpec]:
    """Return the per-trajectory specs among `names` that are rendered from the model."""
    return [spec for spec in select_specs(names) if not spec.is_captured]


def get_separately_indexed_specs() -> list[FrameModalitySpec]:
    """Return the specs that have their own `load_dataset` config in a tree, as in a pack."""
    return [s for s in get_frame_specs() if not (s.is_in_default_config or s.is_preview)]


def group_specs_by_shard(
    specs: Iterable[TrajectoryModalitySpec] | None = None,
) -> dict[str, list[FrameModalitySpec]]:
    """Group the per-frame `specs` (by default all) by their shard directory in a pack."""
    groups: dict[str, list[FrameModalitySpec]] = {}
    for spec in get_frame_specs(specs):
        groups.setdefault(spec.shard_directory, []).append(spec)
    return groups


def get_modality_names(specs: Iterable[ModalitySpec]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(spec.name for spec in specs))


def get_default_modalities() -> tuple[str, ...]:
    return tuple(name for name, spec in MODALITIES.items() if spec.is_default)


def get_base_modalities() -> tuple[str, ...]:
    return tuple(name for name, spec in MODALITIES.items() if spec.is_base)


def get_dependency_names(names: Collection[str]) -> set[str]:
    return {dependency.name for spec in select_specs(names) for dependency in spec.dependencies}


def needs_motion(names: Collection[str]) -> bool:
    """Return whether rendering the modalities `names` needs splats that store motion."""
    return any(spec.requires_motion for spec in select_specs(names))


def needs_confidence(names: Collection[str]) -> bool:
    """Return whether rendering the modalities `names` needs splats that store confidence."""
    return any(spec.requires_confidence for spec in select_specs(names))


def list_trajectory_files(
    trajectory: Trajectory,
    modalities: Sequence[TrajectoryModalitySpec],
    frame_count: int,
    is_pack: bool,
) -> list[str]:
    """Return the paths of `trajectory` in write order. The last is the camera file, which marks
    the trajectory as finished."""
    if is_pack:
        groups = group_specs_by_shard(modalities).values()
        paths = [specs[0].get_shard_path(trajectory) for specs in groups]
        paths += [*list_standalone_files(trajectory, modalities), trajectory.offsets_path]
    else:
        paths = [path for spec in modalities for path in spec.list_paths(trajectory, frame_count)]
    return [*paths, trajectory.checksums_path, trajectory.cameras_path]


def list_standalone_files(
    trajectory: Trajectory, modalities: Sequence[TrajectoryModalitySpec]
) -> list[str]:
    """Return the paths of the files of `modalities` that are the same in a tree and in a pack."""
    specs = (spec for spec in modalities if isinstance(spec, StandaloneFileSpec))
    return [path for spec in specs for path in spec.list_paths(trajectory, 0)]


def list_possible_trajectory_paths(trajectory: Trajectory) -> list[str]:
    """Return every file and directory that `trajectory` may have, its camera file first."""
    pack_paths = list_trajectory_files(trajectory, get_trajectory_specs(), 0, is_pack=True)
    return [*reversed(pack_paths), *(spec.get_directory(trajectory) for spec in get_frame_specs())]


def list_release_directories() -> list[str]:
    """Return the names of all released directories that a scene may have, the cameras' first."""
    return [
        CAMERA_DIRECTORY,
        CHECKSUM_DIRECTORY,
        OFFSET_DIRECTORY,
        *group_specs_by_shard(),
        *MODALITIES,
    ]
