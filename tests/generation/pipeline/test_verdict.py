"""The verdict that ends `real4d generate`."""

import pytest

from real4d_hf.format.manifest import SceneInfo
from real4d_hf.generation.pipeline.verdict import format_verdict
from real4d_hf.generation.train.camera_diagnostics import add_unexplained_warnings

GOOD = {"unexplained_pct": 0.2, "valid_image_pct": 98, "valid_depth_pct": 91, "heldout_psnr": 31}
LAG = "is out of sync: 3 frame(s) late (corrected)"


def get_verdict_lines(quality, warnings=None):
    entry = SceneInfo(frames=1, height=8, width=8, fps=1, trajectories=[], quality=quality)
    entry.camera_warnings = warnings or {}
    return format_verdict("custom/room", entry).splitlines()


def test_good_scene_takes_one_line():
    summary = "98 % verified color, 91 % valid depth, 31.0 dB on held-out cameras"
    assert get_verdict_lines(GOOD) == [f"custom/room: good ({summary})."]


@pytest.mark.parametrize(
    ("metric", "good", "limited", "poor"),
    [
        ("unexplained_pct", 3, 15, 16),
        ("valid_image_pct", 90, 70, 69),
        ("valid_depth_pct", 70, 30, 29),
        ("heldout_psnr", 27, 22, 21),
    ],
)
def test_each_metric_sets_grade_and_states_its_value(metric, good, limited, poor):
    assert len(get_verdict_lines(GOOD | {metric: good})) == 1
    for value, label in ((limited, "usable, with limits"), (poor, "poor")):
        headline, limitation = get_verdict_lines(GOOD | {metric: value})
        assert headline == f"custom/room: {label}."
        assert f" {value}" in limitation


def test_worst_limitation_is_first():
    headline, first, second = get_verdict_lines(GOOD | {"valid_image_pct": 80, "heldout_psnr": 9})
    assert ("poor" in headline, "9.0 dB" in first, "80 %" in second) == (True, True, True)


def test_transparent_pixels_are_not_a_limitation():
    quality = GOOD | {"valid_image_pct": 19, "valid_depth_pct": 18}
    assert "poor" in get_verdict_lines(quality)[0]
    assert "good (95 % verified" in get_verdict_lines(quality | {"transparent_pct": 80})[0]


def test_only_uncorrected_camera_error_lowers_grade():
    assert get_verdict_lines(GOOD, {"cam02": LAG}) == [
        "custom/room: good.",
        f"  Camera cam02 {LAG}.",
    ]
    warning = f"{LAG}; fits 12 dB worse than the others: check its calibration, or hold it out"
    assert "with limits" in get_verdict_lines(GOOD, {"cam02": warning})[0]


def test_unexplained_views_share_one_line():
    warnings = add_unexplained_warnings({"cam07": LAG}, {f"cam{k:02}": k / 100 for k in range(20)})
    assert list(warnings) == [f"cam{k:02}" for k in range(4, 20)]
    _, unexplained, lag = get_verdict_lines(GOOD | {"unexplained_pct": 9.5}, warnings)
    assert "19 % of cam19, 18 % of cam18" in unexplained
    assert "11 more" in unexplained
    assert lag == f"  Camera cam07 {LAG}."


def test_one_unexplained_view_limits_good_average():
    headline, limitation = get_verdict_lines(GOOD, add_unexplained_warnings({}, {"cam01": 0.3}))
    assert "with limits" in headline
    assert "30 % of cam01" in limitation


def test_scene_without_color_verification_is_not_good():
    assert "with limits" in get_verdict_lines({"valid_depth_pct": 99})[0]
