"""Test the motion tracker on the ray-traced studio, with exact depth instead of a model's."""

from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
from helpers.splats import build_tiny_model

from real4d_hf.generation.capture.frame_cache import CachedView, write_frame_file
from real4d_hf.generation.model_renderer import ModelRenders
from real4d_hf.generation.motion import tracks
from real4d_hf.generation.motion.background import estimate_background
from real4d_hf.generation.motion.nodes import connect_nodes
from real4d_hf.generation.motion.rest import STATIONARY, resolve_labels
from real4d_hf.generation.motion.track_graph import TrackGraph
from real4d_hf.generation.motion.tracker import MotionTracker
from real4d_hf.generation.stereo.views import StereoViews
from real4d_hf.generation.synthetic.realistic_scenes import Walk
from real4d_hf.generation.synthetic.scenes import Studio
from real4d_hf.generation.verification.verifier import DepthVerifier
from real4d_hf.geometry.cameras import (
    build_pose,
    get_pixel_centers,
    project_points,
    unproject_pixels,
)
from real4d_hf.geometry.motion import PointTracks
from real4d_hf.splats.motion import (
    DYNAMIC,
    STATIC,
    UNKNOWN,
    DeformationNodes,
    compute_pixel_scene_flow,
)

SIZE, FRAME_COUNT, FPS = (144, 192), 7, 30
MODEL_UNIT = 3.0  # meters per unit of `build_tiny_model`


class SmallerSphereStudio(Studio):
    """Places the spheres' surfaces inside the true ones, as a trained model does."""

    def build_geometry(self, time):
        geometry = super().build_geometry(time)
        geometry.spheres[:, 3] -= 0.02
        return geometry


class RotatingSphereStudio(Studio):
    """Rotates the spheres without translation, so that depth is constant."""

    def build_geometry(self, time):
        geometry = super().build_geometry(0)
        geometry.spheres[:, 7] = 2 * time
        return geometry


class SlowSphereStudio(Studio):
    """Moves the spheres a quarter of a pixel per frame, so that they resemble background."""

    def build_geometry(self, time):
        geometry = super().build_geometry(0)
        geometry.spheres[:, 0] += 0.13 * time
        return geometry


class MovingLightStudio(Studio):
    """Moves only the light, and with it every shadow."""

    def build_geometry(self, time):
        return super().build_geometry(0)._replace(light_position=(3 * time - 0.6, -2.8, 0.4))


class SwayingFigure(Walk):
    """Shows the figure after it has stopped, when only its contours change between frames."""

    @staticmethod
    def build_rig(rows, columns, size):
        return Walk.build_rig(rows, columns // 2, size)

    def build_moving_solids(self, rng, time):
        return super().build_moving_solids(rng, 2 + 4 * time)


@cache
def render_frame(scene, view, frame_time):
    """Return the image and depth of `scene` in `view`, at `frame_time` frames."""
    intrinsics, poses = scene.build_rig(2, 6, SIZE)
    return scene.render_view(intrinsics, poses[view], SIZE, frame_time / FPS)


def run_tracker(directory, scene, frame_count, depth_scene=None, delay_per_frame=0.0):
    """Track the images of `scene` with the depth of `depth_scene`, which defaults to `scene`."""
    cameras, delays = [], delay_per_frame * np.arange(frame_count)
    intrinsics, poses = scene.build_rig(2, 6, SIZE)
    for view, pose in enumerate(poses):
        images = (
            scene.apply_sensor_model(render_frame(scene, view, index + delay)[0], view, index)
            for index, delay in enumerate(delays)
        )
        write_frame_file(path := directory / f"{view}.frames", images, frame_count)
        cameras.append(CachedView(f"cam{view:02d}", intrinsics, pose, SIZE, delays, path, None))

    def render_views(index):
        renders = (render_frame(depth_scene or scene, view, index) for view in range(len(poses)))
        images, depths = map(np.stack, zip(*renders, strict=True))
        return ModelRenders(depths, images)

    model = build_tiny_model(frame_count)
    for group in model.dynamic:
        group["velocities"].zero_()
    renderer = SimpleNamespace(views=StereoViews.from_cameras(cameras), render_frame=render_views)
    renderer.static = render_views(0)
    verifier = DepthVerifier(renderer, cameras, [0] * len(cameras))
    tracker = MotionTracker(model, verifier, estimate_background(renderer, verifier))
    frames = map(verifier.verify_frame, range(frame_count))
    list(tracker.track_frames(map(tracker.prepare_frame, frames)))
    return tracker


def compute_scene_flows(tracker, scene, index):
    """Return the (N, 3) estimated and exact scene flow at `index`, over three views."""
    actual, expected, nodes = [], [], tracker.build_motion().nodes[index]
    intrinsics, poses = scene.build_rig(2, 6, SIZE)
    for view in range(0, len(poses), 4):
        pose, depth = poses[view], render_frame(scene, view, index)[1]
        points = unproject_pixels(get_pixel_centers(SIZE), depth, intrinsics, pose)
        model_pose = build_pose(pose[:3, :3], pose[:3, 3] / MODEL_UNIT)
        actual.append(compute_pixel_scene_flow(nodes, depth / MODEL_UNIT, intrinsics, model_pose))
        expected.append(scene.advect_points(points, index / FPS, (index + 1) / FPS) - points)
    return MODEL_UNIT * np.reshape(actual, (-1, 3)), np.reshape(expected, (-1, 3))


@pytest.fixture(scope="module")
def tracker_run(tmp_path_factory):
    """Return the tracker of the studio, and the arguments of each step of its `TrackGraph`."""
    directory, calls = tmp_path_factory.mktemp("tracker"), []
    advance_tracks = TrackGraph.advance_tracks

    def record_call(graph, *arguments):
        calls.append(arguments)
        return advance_tracks(graph, *arguments)

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(TrackGraph, "advance_tracks", record_call)
        return run_tracker(directory, Studio(5), FRAME_COUNT, SmallerSphereStudio(5)), calls


@pytest.fixture(scope="module")
def tracker(tracker_run):
    return tracker_run[0]


def compute_final_errors(calls):
    """Run a `TrackGraph` on `calls`. Return its steps, and the first step's tracks' final errors.

    Errors are in node spacings, and NaN for a track that is not confirmed at the end.
    """
    graph = TrackGraph()
    first, *_, last = steps = [graph.advance_tracks(*arguments) for arguments in calls]
    expected = Studio(5).advect_points(MODEL_UNIT * first.starts, 0, len(calls) / FPS, 0.04)
    actual, mask = np.full(expected.shape, np.nan), last.is_confirmed & (last.ids < len(expected))
    actual[last.ids[mask]] = last.ends[mask]
    return steps, np.linalg.norm(actual - expected / MODEL_UNIT, axis=1) / calls[0][0].spacing


def test_advected_points_keep_their_color():
    studio, pose, size = Studio(5), Studio.build_rig(2, 6, SIZE)[1][0], (288, 384)
    intrinsics = Studio.build_rig(1, 1, size)[0]
    (before, depth), (after, _) = (studio.render_view(intrinsics, pose, size, t) for t in (0, 0.05))
    points = unproject_pixels(get_pixel_centers(size), depth, intrinsics, pose)
    advected = studio.advect_points(points, 0, 0.05)
    moving = (advected != points).any(-1)
    x, y = project_points(advected[moving], intrinsics, pose)[0].astype(int).T
    assert np.percentile(np.abs(after[y, x].astype(int) - before[moving]), 70) < 12


def test_rigidity_term_propagates_motion_to_unobserved_nodes():
    positions = np.indices((4, 4, 1)).reshape(3, -1).T.astype(np.float32)
    rotation, translation = np.array([[0.004, -0.002, 0.006], [0.02, 0, -0.01]])
    expected = np.c_[np.cross(rotation, positions) + translation, np.tile(rotation, (16, 1))]
    graph = connect_nodes(positions, np.zeros_like(positions), np.zeros(16, bool))
    motions = np.zeros((16, 6), np.float32)
    equations, observed = np.zeros((16, 7, 7), np.float32), [0, 3, 12]
    equations[observed, :3, :3] = 1e4 * np.eye(3)
    for _ in range(4):
        equations[observed, 6, :3] = 1e4 * (motions - expected)[observed, :3]
        motions = graph.update_motions(motions, equations)
    np.testing.assert_allclose(motions, expected, atol=1e-4)


def test_scene_flow_covers_spheres_but_not_shadows(tracker):
    actual, expected = compute_scene_flows(tracker, Studio(5), 3)
    moving, valid = expected.any(1), np.isfinite(actual[:, 0])
    assert valid[moving].mean() > 0.8
    assert valid[~moving].mean() > 0.95
    assert actual[valid & ~moving].any(1).mean() < 0.002
    errors = np.linalg.norm(actual - expected, axis=1)[valid & moving]
    assert errors.mean() < 0.12 * np.linalg.norm(expected[moving], axis=1).mean()


def test_tracks_follow_true_surface_of_rotating_spheres(tracker):
    point_tracks = tracker.build_motion().tracks
    starts, ends = (MODEL_UNIT * point_tracks.at(index) for index in (0, FRAME_COUNT - 1))
    expected = Studio(5).advect_points(starts, 0, (FRAME_COUNT - 1) / FPS, 0.04)
    distances, errors = (np.linalg.norm(expected - points, axis=1) for points in (starts, ends))
    moving, static = np.isfinite(errors) & (distances > 0), np.isfinite(errors) & (distances == 0)
    assert moving.sum() > 100
    assert np.median(errors[moving] / distances[moving]) < 0.05
    assert static.sum() > 300
    assert (errors[static] > 0).mean() < 0.02


def test_templates_cancel_drift_of_biased_scene_flow(tracker_run):
    bias = np.array([0, 0.06, 0, 0, 0, 0], np.float32)
    calls = [(nodes._replace(motions=nodes.motions + bias), rest) for nodes, rest in tracker_run[1]]
    assert np.nanmedian(compute_final_errors(calls)[1]) < 0.35 * bias[1] * len(calls)


def test_tracks_are_found_again_after_occlusion(tracker_run):
    def occlude_top(depths, index):
        is_occluded = (np.arange(SIZE[0]) < 0.6 * SIZE[0])[:, None] & (index in (2, 3))
        return np.where(is_occluded, depths / 2, depths)

    calls = []
    for index, (nodes, images) in enumerate(tracker_run[1]):
        pairs = images.pairs._replace(next_depths=occlude_top(images.pairs.next_depths, index + 1))
        depths = {name: occlude_top(getattr(images, name), index) for name in images._fields[1:4]}
        calls.append((nodes, images._replace(pairs=pairs, **depths)))
    steps, errors = compute_final_errors(calls)
    occluded = steps[2].ids[~steps[2].is_confirmed & (steps[2].ids < len(errors))]
    assert len(occluded) > 30
    assert (errors[occluded] < 0.3).mean() > 0.7


def test_swaying_textureless_figure_is_dynamic(tmp_path):
    scene = SwayingFigure(1)
    actual, expected = compute_scene_flows(run_tracker(tmp_path, scene, 7), scene, 1)
    moving, dynamic = expected.any(1), np.nan_to_num(actual).any(1)
    assert dynamic[moving].mean() > 0.9
    assert (actual[moving] == 0).all(1).mean() < 0.02
    assert dynamic[~moving].mean() < 0.002


def test_slow_node_is_static_only_with_texture_and_resting_tracks():
    positions = np.array([[0, 0, 0], [10, 0, 0], [20, 0, 0]], np.float32)
    paths = np.repeat(positions[:, None], 30, 1)
    paths[2, :, 1] = 0.015 * np.arange(30)
    point_tracks = PointTracks(np.zeros(3, int), np.full(3, 30), paths.reshape(-1, 3))
    labels = np.array([STATIONARY, DYNAMIC, STATIONARY], np.uint8)
    nodes = DeformationNodes(positions, 0 * positions, 0 * positions, labels, 1.0)
    assert resolve_labels(nodes, point_tracks, 15).labels.tolist() == [STATIC, UNKNOWN, DYNAMIC]


def test_track_point_limit_keeps_longest_tracks(tracker, monkeypatch):
    unlimited = tracker.build_motion().tracks
    monkeypatch.setattr(tracks, "MAX_TRACK_POINTS", len(unlimited.points) - 1)
    limited = tracker.build_motion().tracks
    assert limited.lengths.min() > unlimited.lengths.min()
    assert limited.lengths.max() == FRAME_COUNT


def test_moving_light_produces_no_scene_flow(tmp_path):
    scene = MovingLightStudio(5)
    actual, _ = compute_scene_flows(run_tracker(tmp_path, scene, 3), scene, 1)
    assert (actual == 0).all(1).mean() > 0.93
    assert np.nan_to_num(actual).any(1).mean() < 0.001


@pytest.mark.parametrize("scene_class", [RotatingSphereStudio, SlowSphereStudio])
def test_motion_at_background_depth_is_not_labeled_static(tmp_path, scene_class):
    scene = scene_class(5)
    actual, expected = compute_scene_flows(run_tracker(tmp_path, scene, 5), scene, 0)
    moving = expected.any(1)
    assert (actual[moving] == 0).all(1).mean() < 0.15
    assert np.nanmedian(np.linalg.norm(actual - expected, axis=1)[moving & actual.any(1)]) < 0.003


def test_scene_flow_is_normalized_by_frame_interval(tmp_path):
    tracker = run_tracker(tmp_path, Studio(5), 2, delay_per_frame=0.25)
    actual, expected = compute_scene_flows(tracker, Studio(5), 0)
    ratios = np.linalg.norm(actual, axis=1) / np.linalg.norm(expected, axis=1).clip(1e-9)
    assert np.nanmedian(ratios[expected.any(1)]) == pytest.approx(1, abs=0.06)
