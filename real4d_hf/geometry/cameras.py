"""Pinhole cameras in NumPy. Functions broadcast over leading axes.

Axes are OpenCV's (x right, y down, z forward), and the center of pixel (0, 0) is (0.5, 0.5).
"""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from real4d_hf.core.arrays import F64, Array, Bool, Size


@dataclass(frozen=True)
class CameraTrack:
    """The cameras of one trajectory, one for each frame."""

    intrinsics: F64  # (N, 3, 3) pixels
    c2w: F64  # (N, 4, 4)
    time: F64  # (N,) seconds from the first frame
    image_names: tuple[str, ...]  # (N,) the reference camera that the trajectory starts at
    size: Size
    valid_depth: F64 = field(default_factory=lambda: np.empty(0))
    """This is the (N,) fraction of each frame's pixels that have depth, or NaN if not declared."""
    valid_image: F64 = field(default_factory=lambda: np.empty(0))
    """This is the (N,) fraction of each frame's pixels with verified color, or NaN likewise."""

    def __post_init__(self) -> None:
        for name in ("valid_depth", "valid_image"):
            if not len(getattr(self, name)):
                object.__setattr__(self, name, np.full(len(self), np.nan))

    def __len__(self) -> int:
        return len(self.time)


def build_intrinsics(fx: ArrayLike, fy: ArrayLike, cx: ArrayLike, cy: ArrayLike) -> F64:
    """Return (..., 3, 3) intrinsics from the focal lengths and principal point, in pixels."""
    matrix = np.zeros((*np.broadcast(fx, fy, cx, cy).shape, 3, 3))
    matrix[..., 0, 0], matrix[..., 1, 1] = fx, fy
    matrix[..., 0, 2], matrix[..., 1, 2], matrix[..., 2, 2] = cx, cy, 1
    return matrix


def get_pinhole_parameters(intrinsics: F64) -> F64:
    """Return (..., 4) fx, fy, cx and cy from (..., 3, 3) `intrinsics`."""
    return intrinsics[..., [0, 1, 0, 1], [0, 1, 2, 2]]


def build_pose(rotation: ArrayLike, translation: ArrayLike) -> F64:
    """Return (..., 4, 4) poses from a (..., 3, 3) `rotation` and a (..., 3) `translation`."""
    pose = np.zeros((*np.shape(translation)[:-1], 4, 4))
    pose[..., :3, :3], pose[..., :3, 3], pose[..., 3, 3] = rotation, translation, 1
    return pose


def invert_pose(pose: F64) -> F64:
    """Invert the rigid (..., 4, 4) `pose`, from c2w to w2c or the reverse."""
    rotation = pose[..., :3, :3].swapaxes(-1, -2)
    return build_pose(rotation, -(rotation @ pose[..., :3, 3:])[..., 0])


def flip_opengl_axes(c2w: F64) -> F64:
    """Convert (..., 4, 4) `c2w` to or from OpenGL's camera axes (y up, z back)."""
    return c2w @ np.diag([1.0, -1, -1, 1])


def orthonormalize_pose(pose: F64) -> F64:
    """Return the (..., 4, 4) `pose`, which must pass `is_rigid`, with an orthonormal rotation."""
    left, _, right = np.linalg.svd(pose[..., :3, :3])
    return build_pose(left @ right, pose[..., :3, 3])


def to_quats_wxyz(rotation: F64) -> F64:
    """Convert a (..., 3, 3) `rotation` to (..., 4) Hamilton unit quaternions with w >= 0."""
    trace = np.trace(rotation, axis1=-2, axis2=-1)[..., None, None]
    products = np.empty((*rotation.shape[:-2], 4, 4))  # four times each pair of components
    products[..., :1, :1] = 1 + trace
    products[..., 1:, 1:] = rotation + rotation.swapaxes(-1, -2) + (1 - trace) * np.eye(3)
    antisymmetric = rotation - rotation.swapaxes(-1, -2)
    products[..., 0, 1:] = products[..., 1:, 0] = antisymmetric[..., [2, 0, 1], [1, 2, 0]]
    largest = np.diagonal(products, axis1=-2, axis2=-1).argmax(-1)  # its row is the most precise
    row = np.take_along_axis(products, largest[..., None, None], -2)[..., 0, :]
    return np.asarray(row / np.copysign(np.linalg.norm(row, axis=-1, keepdims=True), row[..., :1]))


def is_rigid(pose: F64, tolerance: float = 1e-3) -> Bool:
    """Return whether each (..., 4, 4) `pose` is a finite proper rotation and a translation."""
    with np.errstate(all="ignore"):
        rotation = pose[..., :3, :3]
        orthogonality_error = np.abs(rotation @ rotation.swapaxes(-1, -2) - np.eye(3)).max((-1, -2))
        last_row_error = np.abs(pose[..., 3, :] - [0, 0, 0, 1]).max(-1)
        rigid = (np.maximum(orthogonality_error, last_row_error) < tolerance) & (
            np.linalg.det(rotation) > 0
        )
    return np.asarray(rigid & np.isfinite(pose).all((-1, -2)))


def build_look_at_pose(position: ArrayLike, target: ArrayLike, down: ArrayLike = (0, 1, 0)) -> F64:
    """Return the (4, 4) c2w of a camera at `position` that faces `target`."""
    forward = np.subtract(target, position)
    right = np.cross(np.asarray(down), forward)
    axes = np.stack([right, np.cross(forward, right), forward], -1)
    return build_pose(axes / np.linalg.norm(axes, axis=0), position)


def estimate_upright_rotation(c2w: F64) -> F64:
    """Return the (3, 3) rotation from world axes to z-up axes, estimated from (N, 4, 4) `c2w`."""
    x_axes, down = c2w[:, :3, 0], c2w[:, :3, 1].mean(0) + 1e-3 * c2w[0, :3, 1]
    # Cameras pitch but rarely roll, so the down direction is perpendicular to their x axes.
    down = np.linalg.solve(x_axes.T @ x_axes / len(c2w) + 0.01 * np.eye(3), down)
    return build_look_at_pose(np.zeros(3), -down, np.cross(x_axes[0], down))[:3, :3].T


def get_pixel_centers(size: Size) -> F64:
    """Return the (H, W, 2) x and y of the pixel centers of an image of `size`."""
    return np.stack(list(np.indices(size)[::-1] + 0.5), -1, dtype=np.float64)


def unproject_pixels(pixels: F64, depth: ArrayLike, intrinsics: F64, c2w: F64) -> F64:
    """Return (..., N, 3) world points from (..., N, 2) `pixels` and their (..., N) z-`depth`."""
    focal, principal_point = intrinsics[..., None, [0, 1], [0, 1]], intrinsics[..., None, :2, 2]
    xy = (pixels - principal_point) / focal
    camera_points = (
        np.concatenate([xy, np.ones_like(xy[..., :1])], -1) * np.asarray(depth)[..., None]
    )
    return np.asarray(camera_points @ c2w[..., :3, :3].swapaxes(-1, -2) + c2w[..., None, :3, 3])


def to_camera_coordinates(points: F64, c2w: F64) -> F64:
    """Transform (..., N, 3) world `points` into the frame of the camera at `c2w`."""
    return np.asarray((points - c2w[..., None, :3, 3]) @ c2w[..., :3, :3])


def project_points(points: F64, intrinsics: F64, c2w: F64) -> tuple[F64, F64]:
    """Return the (..., N, 2) pixels and (..., N) z-depth of (..., N, 3) world `points`."""
    camera_points = to_camera_coordinates(points, c2w)
    with np.errstate(divide="ignore", invalid="ignore"):
        return camera_points @ intrinsics[..., :2, :].swapaxes(-1, -2) / camera_points[
            ..., 2:
        ], camera_points[..., 2]


def build_projection_matrix(intrinsics: F64, c2w: F64) -> F64:
    """Return the (..., 3, 4) product of `intrinsics` and w2c, which gives (x z, y z, z)."""
    return np.asarray(intrinsics @ invert_pose(c2w)[..., :3, :])


def is_in_view(pixels: Array, depth: Array, size: Size) -> Bool:
    """Return whether (..., 2) `pixels` lie in an image of `size` and have a positive `depth`."""
    x, y = pixels[..., 0], pixels[..., 1]
    return np.asarray((depth > 0) & (x >= 0) & (x < size[1]) & (y >= 0) & (y < size[0]))


def mirror_poses(c2w: F64) -> F64:
    """Return (..., 4, 4) `c2w` for horizontally flipped images, in a world mirrored along x."""
    mirror = np.diag([-1.0, 1, 1, 1])
    return np.asarray(mirror @ c2w @ mirror)


def mirror_intrinsics(intrinsics: F64, width: int) -> F64:
    """Return (..., 3, 3) `intrinsics` for horizontally flipped images of this `width`."""
    mirrored = intrinsics.copy()
    mirrored[..., 0, 1:] = [0, width] - intrinsics[..., 0, 1:]
    return mirrored
