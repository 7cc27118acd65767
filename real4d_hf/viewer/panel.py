"""The HTML of the side panel's images and tables. All text from a dataset is escaped."""

import base64
import html
import re
from collections.abc import Iterable, Mapping

import numpy as np

from real4d_hf.core.arrays import U8, U16, Size
from real4d_hf.format.camera_files import compute_valid_fraction
from real4d_hf.format.codecs import MAX_DEPTH_MM, MILLIMETERS_PER_METER, encode_jpeg
from real4d_hf.format.confidence import (
    PERCENT_BITS,
    compute_image_fraction,
    unpack_confidence,
    unpack_image_mask,
)
from real4d_hf.format.images import colorize_depth
from real4d_hf.format.manifest import SceneInfo
from real4d_hf.geometry.cameras import get_pinhole_parameters
from real4d_hf.geometry.windows import (
    CropWindow,
    limit_longer_side,
    resample_area,
    resample_nearest,
)
from real4d_hf.viewer.browser import build_pointer_attributes
from real4d_hf.viewer.scenes import ViewerFrame, find_endpoints

_THUMBNAIL_SIDE = 480  # pixels
_INVALID_COLOR = np.array([255, 0, 255], np.uint8)
_TICK_COUNT, _GRADIENT_STOP_COUNT = 5, 33


def make_thumbnail(image: U8) -> U8:
    return resample_area(image, _get_thumbnail_window((image.shape[0], image.shape[1])))


def format_images(
    frame: ViewerFrame, range_mm: tuple[int, int], is_metric: bool, mark_invalid: bool
) -> str:
    """Return the thumbnails of `frame` as HTML, with depth colored over `range_mm`.

    viser's own image control drops images that are replaced before they have loaded.
    """
    window, images, captions = _get_thumbnail_window(frame.size), {}, {}
    if frame.image is not None:
        images["RGB"] = make_thumbnail(frame.image)
    if frame.photo is not None:
        images["Photograph"] = make_thumbnail(frame.photo)
    if frame.depth_mm is not None:
        depth_mm = resample_nearest(frame.depth_mm, window)
        images["Depth"] = colorize_depth(depth_mm, range_mm)
        captions["Depth"] = f": {compute_valid_fraction(frame.depth_mm):.1%} valid"
        if mark_invalid and "RGB" in images:
            tinted = images["RGB"] // 2 + _INVALID_COLOR // 2
            images["RGB"] = np.where(depth_mm[..., None] > 0, images["RGB"], tinted)
    if (packed := frame.packed_confidence) is not None:
        images["Confidence"] = _colorize_confidence(resample_nearest(packed, window))
        fraction = compute_image_fraction(packed)
        captions["Confidence"] = f": white is high; {fraction:.1%} verified color, the rest magenta"
    if (motion := frame.colorize_motion(window)) is not None:
        images["Motion"], captions["Motion"] = motion, ": white is static, gray unknown"
    figures = "".join(
        f'<figure><img alt="{label}" decoding="sync" {build_pointer_attributes(*frame.size)}'
        f' src="data:image/jpeg;base64,{base64.b64encode(encode_jpeg(image)).decode()}">'
        f"<figcaption>{label}{captions.get(label, '')}</figcaption></figure>"
        for label, image in images.items()
    )
    color_bar = _format_color_bar(range_mm, is_metric) if "Depth" in images else ""
    return _format_block(f'<div class="images">{figures}</div>{color_bar}')


def _colorize_confidence(packed: U8) -> U8:
    """Return gray levels of -log10(1 - confidence), tinted where the color is not verified."""
    error_rate = (1 - unpack_confidence(packed)).clip(min=0.01)
    gray = np.rint(-np.log10(error_rate) / 2 * 255).astype(np.uint8)[..., None].repeat(3, -1)
    return np.where(unpack_image_mask(packed)[..., None], gray, gray // 2 + _INVALID_COLOR // 2)


def format_pixel_info(frame: ViewerFrame, pixel: str, is_metric: bool) -> str:
    """Return the depth and motion of `frame` at `pixel`, a text such as "12, 34", as HTML."""
    if frame.depth_mm is None:
        return _format_block("This dataset has no depth.")
    match = re.fullmatch(r"\s*(\d{1,5})[,\s]+(\d{1,5})\s*", pixel)
    if not match or int(match[1]) >= frame.size[1] or int(match[2]) >= frame.size[0]:
        return _format_block("Point at an image, or click the scene, to read its depth.")
    x, y = int(match[1]), int(match[2])
    depth = frame.depth_mm[y, x] / MILLIMETERS_PER_METER
    text = f"Depth at {x}, {y}: " + (f"{depth:.3f} {_get_unit(is_metric)}" if depth else "invalid")
    if frame.packed_confidence is not None and depth:
        text += f"; confidence {frame.packed_confidence[y, x] & PERCENT_BITS} %"
    if frame.scene_flow is not None and depth:
        speed = np.linalg.norm(frame.scene_flow[y, x])
        text += "; motion unknown" if np.isnan(speed) else f"; moves {speed:.4f} per frame"
    return _format_block(f"<b>{text}</b>")


def format_camera_info(frame: ViewerFrame) -> str:
    parameters = (f"{value:.2f}" for value in get_pinhole_parameters(frame.camera.intrinsics))
    intrinsics = _format_table([("fx", "fy", "cx", "cy"), parameters])
    pose = _format_table([f"{value:z.4f}" for value in row] for row in frame.camera.c2w[:3])
    size = f"<p>{frame.size[1]}x{frame.size[0]} pixels</p>"
    return _format_block(f"{size}{intrinsics}<p>c2w, with OpenCV's axes</p>{pose}")


def format_scene_info(info: SceneInfo | None, trajectory: str) -> str:
    """Return `info` as HTML, with the omitted trajectories that start where `trajectory` does."""
    if info is None:
        return _format_block("No manifest describes this scene.")
    summary = {
        "Split": info.split or "train",
        "License": info.license or "not stated",
        "Scale": "metric" if info.is_metric else "not metric",
        "Frames": f"{info.frames} at {info.fps:.4g} fps",
        "Trajectories": f"{len(info.trajectories):,}, and {len(info.left_out):,} omitted",
    }
    quality = {name: f"{value:g}" for name, value in info.quality.items()}
    start = _get_start_camera(trajectory)
    omitted = {
        name: text for name, text in info.left_out.items() if _get_start_camera(name) == start
    }
    return _format_block(
        f"<p>{html.escape(info.caption or '')}</p>{_format_table((summary | quality).items())}"
        + _format_reasons("Camera warnings", info.camera_warnings)
        + _format_reasons(f"Omitted, from {start}", omitted)
    )


def _get_start_camera(trajectory: str) -> str:
    return (find_endpoints(trajectory) or ("",))[0]


def _get_unit(is_metric: bool) -> str:
    return "m" if is_metric else "units (not metric)"


def _get_thumbnail_window(size: Size) -> CropWindow:
    return CropWindow.from_full_image(size, limit_longer_side(size, _THUMBNAIL_SIDE))


def _format_block(content: str) -> str:
    return f'<div class="real4d">{content}</div>'


def _format_table(rows: Iterable[Iterable[object]]) -> str:
    cells = ("".join(f"<td>{html.escape(str(cell))}</td>" for cell in row) for row in rows)
    return f"<table>{''.join(f'<tr>{row}</tr>' for row in cells)}</table>"


def _format_reasons(title: str, reasons: Mapping[str, str]) -> str:
    lines = "".join(f"<p>{html.escape(f'{name}: {text}')}</p>" for name, text in reasons.items())
    return f"<p><b>{html.escape(title)}</b></p>{lines}" if lines else ""


def _format_color_bar(range_mm: tuple[int, int], is_metric: bool) -> str:
    def sample_depths(count: int) -> U16:
        near, far = (min(max(limit, 1), MAX_DEPTH_MM) for limit in range_mm)
        return np.geomspace(near, far, count).round().astype(np.uint16)

    colors = colorize_depth(sample_depths(_GRADIENT_STOP_COUNT)[None], range_mm)[0]
    stops = ",".join(f"rgb({r},{g},{b})" for r, g, b in colors)
    tick_depths = sample_depths(_TICK_COUNT) / MILLIMETERS_PER_METER
    ticks = "".join(f"<span>{depth:.3g}</span>" for depth in tick_depths)
    return (
        f'<div style="height:10px;background:linear-gradient(to right,{stops})"></div>'
        f'<div class="ticks">{ticks}</div><p>Depth in {_get_unit(is_metric)}. Black is invalid.</p>'
    )
