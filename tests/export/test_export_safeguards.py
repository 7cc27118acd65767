"""Default exports must not mislead a reader, leak test views, undo an edit or replace a file."""

import json

import numpy as np
import pytest
import torch
from helpers.scene_splats import ROOM, add_splats
from helpers.splats import build_tiny_splats
from helpers.synthetic import edit_json, read_dataset_files, update_manifest_scene
from helpers.wall import SCENE

from real4d_hf import Real4DError
from real4d_hf.export import export_scene
from real4d_hf.export.output import ExportWriter
from real4d_hf.format.layout import Trajectory
from real4d_hf.format.splat_file import SplatFile
from real4d_hf.format.track_file import TrajectoryTracks, encode_tracks
from real4d_hf.generation import rasterize
from real4d_hf.geometry.motion import PointTracks
from real4d_hf.splats.ply import build_gaussian_table
from real4d_hf.splats.scene import SplatScene
from real4d_hf.storage import open_storage
from real4d_hf.viewer.scenes import open_scene_source


def list_images(directory):
    return sorted(path.stem for path in directory.glob("images/*"))


@pytest.mark.parametrize("format", ["colmap", "nerfstudio"])
def test_model_has_one_time_step_unless_dynamic(shared_wall_tree, tmp_path, format):
    export_scene(shared_wall_tree, SCENE, tmp_path / "a", format)
    assert list_images(tmp_path / "a") == ["cam00_00_000001", "cam01_01_000001"]
    with pytest.raises(Real4DError, match="--frames 1:2, or --dynamic"):
        export_scene(shared_wall_tree, SCENE, tmp_path / "b", format, frames=slice(1, 3))
    export_scene(shared_wall_tree, SCENE, tmp_path / "b", format, dynamic=True)
    assert len(list_images(tmp_path / "b")) == 6


def test_colmap_rejects_principal_point_near_border(wall_tree, output_directory):
    intrinsics = {"K": [[60, 0, 4], [0, 60, 24], [0, 0, 1]]}
    path = wall_tree / SCENE / "camera_params/cam00_00.json"
    edit_json(path, lambda entries: [entry | intrinsics for entry in entries])
    with pytest.raises(Real4DError, match=r"28 pixels off center.*--keep-intrinsics"):
        export_scene(wall_tree, SCENE, output_directory, "colmap")
    export_scene(wall_tree, SCENE, output_directory, "colmap", keep_intrinsics=True)


def test_held_out_camera_is_test_view_and_yields_no_points(tree, tmp_path):
    update_manifest_scene(tree, ROOM, settings={"holdout": ["cam00"]})
    training_names = ["cam01_01", "cam02_02"]
    for format in ("colmap", "nerfstudio", "points"):
        export_scene(tree, ROOM, tmp_path / format, format, frames=slice(1))
        directory = tmp_path / "expected" / format
        export_scene(tree, ROOM, directory, format, frames=slice(1), trajectories=training_names)
    for path in (
        "colmap/sparse/0/images.bin",
        "nerfstudio/sparse_pc.ply",
        "points/frame_000001.ply",
    ):
        assert (tmp_path / path).read_bytes() == (tmp_path / "expected" / path).read_bytes()
    assert list_images(tmp_path / "colmap/test") == ["cam00_00_000001"]
    assert b"cam00_00" in (tmp_path / "colmap/test/sparse/0/images.bin").read_bytes()
    assert (tmp_path / "colmap/test/sparse/0/points3D.bin").read_bytes() == bytes(8)
    transforms = json.loads((tmp_path / "nerfstudio/transforms.json").read_bytes())
    assert transforms["train_filenames"] == [f"images/{n}_000001.jpg" for n in training_names]
    for split in ("val", "test"):
        assert transforms[f"{split}_filenames"] == ["images/cam00_00_000001.jpg"]


@pytest.mark.parametrize(
    ("argument", "expected"), [("identity", ["cam01_01", "cam02_02"]), ("cam00_00", ["cam00_00"])]
)
def test_sequence_of_held_out_camera_must_be_named(tree, output_directory, argument, expected):
    update_manifest_scene(tree, ROOM, settings={"holdout": ["cam00"]})
    export_scene(tree, ROOM, output_directory, "tum", frames=slice(1), trajectories=[argument])
    assert sorted(path.name for path in output_directory.iterdir()) == expected


def test_unverified_depth_is_exported_only_on_request(tree, tmp_path):
    update_manifest_scene(tree, ROOM, settings={"preset": "draft"}, valid_depth={})
    for format in ("points", "tum"):
        with pytest.raises(Real4DError, match="--include-unverified"):
            export_scene(tree, ROOM, tmp_path / format, format)
        export_scene(
            tree, ROOM, tmp_path / format, format, frames=slice(1), include_unverified=True
        )
    for is_included in (False, True):
        directory = tmp_path / str(is_included)
        export_scene(tree, ROOM, directory, "nerfstudio", include_unverified=is_included)
        assert (directory / "depths").exists() == is_included
        assert (directory / "sparse_pc.ply").exists() == is_included


def test_splats_of_edited_scene_require_ignore_edits(tree, output_directory, cli):
    add_splats(tree, ROOM)
    assert open_scene_source(tree).has_splats(ROOM)
    update_manifest_scene(tree, ROOM, edited=["cam00_00"])
    assert not open_scene_source(tree).has_splats(ROOM)
    assert open_scene_source(tree, ignore_edits=True).has_splats(ROOM)
    command = "export", tree, ROOM, output_directory, "--format", "ply", "--frames", "0:1"
    assert "--ignore-edits" in cli(*command, "--overwrite", status=1)
    assert not output_directory.exists()
    cli(*command, "--ignore-edits")


def test_gaussians_have_degree_3_and_match_reader_at_their_zoom():
    scene = SplatScene(SplatFile(build_tiny_splats(), ""), torch.device("cpu"))
    scene.model.static["harmonics"][:] = 0
    intrinsics, c2w = scene.cameras["cam01"]
    intrinsics = intrinsics * [4, 4, 1]
    expected = scene.render_maps(intrinsics, c2w, (48, 64), 0).image.permute(1, 2, 0)

    def compute_error(zoom):
        names, table = build_gaussian_table(scene, 0, zoom)
        assert names[9:54] == [f"f_rest_{k}" for k in range(45)]
        means, _, colors, _, opacities, scales, quats = torch.tensor(table).split(
            [3, 3, 3, 45, 1, 3, 4], 1
        )
        gaussians = means, quats, scales.exp(), opacities[:, 0].sigmoid(), colors * 0.28209 + 0.5
        camera = (torch.tensor(m, dtype=torch.float32) for m in (intrinsics, np.linalg.inv(c2w)))
        return (rasterize(*gaussians, *camera, 64, 48).color - expected).abs().mean()

    assert compute_error(zoom=4) < compute_error(zoom=1) / 3


def test_tapvid3d_selects_or_names_frames_that_have_a_moving_track(motion_tree, output_directory):
    trajectory = Trajectory.from_scene_path(ROOM, "cam00_00")
    c2w = open_storage(motion_tree).read_cameras(trajectory).c2w[0]
    # A static track, and moving ones in frames 0:2, 2:5 and 2:7. The last stops at index 4.
    steps = [*[0] * 7, 1, 2, 3, 4, 5, 2, 3, 4, 4, 4]
    points = np.float32([[0.01 * step, 0, 2] for step in steps] @ c2w[:3, :3].T + c2w[:3, 3])
    tracks = PointTracks(np.array([0, 0, 2, 2]), np.array([7, 2, 3, 5]), points)
    data = encode_tracks(TrajectoryTracks(tracks, 7, np.ones(len(points), bool)))
    (motion_tree / ROOM / "motion/cam00_00_tracks.npz").write_bytes(data)
    arguments = motion_tree, ROOM, output_directory, "tapvid3d"
    with pytest.raises(Real4DError, match="Use --frames 2:5,"):
        export_scene(*arguments, trajectories=["cam00_00"], frames=slice(0, 7))
    with pytest.raises(Real4DError, match="Use --frames 2:5:2,"):
        export_scene(*arguments, trajectories=["cam00_00"], frames=slice(0, 7, 2))
    for frames, expected_indices, expected_ids in [
        (None, [2, 3, 4], [0, 2, 3]),
        (slice(2, 7, 2), [2, 4, 6], [0, 3]),
        (slice(5, 7), [5, 6], [0, 3]),
    ]:
        [path] = export_scene(*arguments, trajectories=["cam00_00"], frames=frames, overwrite=True)
        clip = np.load(path)
        assert clip["frame_indices"].tolist() == expected_indices
        assert clip["track_ids"].tolist() == expected_ids
        assert len(clip["images_jpeg_bytes"]) == len(clip["tracks_XYZ"]) == len(expected_indices)
        assert np.isfinite(clip["tracks_XYZ"]).all()


def test_interrupted_export_is_completed_by_same_command(
    shared_wall_tree, output_directory, cli, monkeypatch
):
    output_directory.mkdir()
    (output_directory / "notes.txt").write_text("user data")
    write_file = ExportWriter.write_file

    def write_and_interrupt(*arguments):
        write_file(*arguments)
        raise KeyboardInterrupt

    command = "export", shared_wall_tree, SCENE, output_directory, "--format", "tum"
    with monkeypatch.context() as patch:
        patch.setattr(ExportWriter, "write_file", write_and_interrupt)
        assert "same command" in cli(*command, status=1)
    assert read_dataset_files(output_directory) == {"notes.txt": b"user data"}
    cli(*command)


def test_camera_page_requires_overwrite(shared_wall_tree, tmp_path, cli):
    (page := tmp_path / "page.html").write_text("user data")
    assert "--overwrite" in cli("view", shared_wall_tree, "--html", page, status=1)
    assert page.read_text() == "user data"
    cli("view", shared_wall_tree, "--html", page, "--overwrite")
    assert SCENE in page.read_text()
