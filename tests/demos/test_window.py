"""Behaviour common to all demonstrations."""

import ast
import gc
import itertools
from pathlib import Path

import numpy as np
import pytest
from matplotlib.backend_bases import MouseEvent, ResizeEvent

import widrow
from widrow import demos

DEMOS_DIRECTORY = Path(demos.__file__).parent


def serialize_plot_data(demo):
    """Return all data plotted in the panels, as bytes."""
    panels = demo.figure.axes[len(demo.sliders) + 1 :]
    arrays = [line.get_xydata() for axes in panels for line in axes.lines]
    arrays += [artist.get_array() for axes in panels for artist in (*axes.images, *axes.collections)]
    return b"".join(np.asarray(array, float).tobytes() for array in arrays)


def assert_layout_fits(demo):
    """Assert that the caption, labelled panels, status line and sliders are inside the figure and do not overlap."""
    figure = demo.figure
    boxes = [artist.get_tightbbox() for artist in (*figure.texts, *figure.axes)]
    assert all(figure.bbox.contains(*box.p0) and figure.bbox.contains(*box.p1) for box in boxes)
    assert not any(first.overlaps(second) for first, second in itertools.combinations(boxes, 2))


def click_axes(axes, x_fraction):
    for event_name in ("button_press_event", "button_release_event"):
        event = MouseEvent(event_name, axes.figure.canvas, *axes.transAxes.transform((x_fraction, 0.5)), button=1)
        axes.figure.canvas.callbacks.process(event_name, event)


@pytest.mark.parametrize("name", demos.DEMOS)
def test_every_slider_changes_plot_and_accepts_both_limits(name):
    demo = demos.make(name)
    initial_values = dict(demo.values)
    initial_data = serialize_plot_data(demo)
    line_counts = [len(axes.lines) for axes in demo.figure.axes]
    assert_layout_fits(demo)
    for slider, control in demo.controls.items():
        assert (
            len(
                {
                    initial_data,
                    *(
                        serialize_plot_data(demo.set(**initial_values | {slider: control.compute_value(position)}))
                        for position in (0, 1)
                    ),
                }
            )
            > 1
        )
    for positions in itertools.product((0, 1), repeat=len(initial_values)):
        demo.set(
            **{
                slider: demo.controls[slider].compute_value(position)
                for slider, position in zip(initial_values, positions, strict=True)
            }
        )
        assert "nan" not in demo.status and "inf" not in demo.status
    assert_layout_fits(demo)
    assert serialize_plot_data(demo.set(**initial_values)) == initial_data
    assert [len(axes.lines) for axes in demo.figure.axes] == line_counts


@pytest.mark.parametrize("name", ["four-points", "adaptive-predictor", "two-weights", "eeg", "equalizer"])
def test_maximum_rate_reports_divergence(name):
    demo = demos.make(name)
    assert not demo.status.startswith("Diverg")
    assert demo.set(rate=demo.controls["rate"].maximum).status.startswith("Diverg")


def test_widgets_respond_when_only_figure_is_referenced():
    figure = demos.make("two-weights").figure
    gc.collect()
    rate, _, reset = figure.axes[:3]
    click_axes(rate, 0.9)
    assert rate.texts[1].get_text() == "1.8" and figure.texts[2].get_text().startswith("Diverging")
    click_axes(reset, 0.5)
    assert rate.texts[1].get_text() == "0.2" and figure.texts[2].get_text().startswith("The noise")


@pytest.mark.parametrize("zoom", [0.7, 1.8])
def test_text_scales_with_window_size(zoom):
    demo = demos.make("eeg")
    demo.figure.set_size_inches(zoom * demo.figure.get_size_inches())
    demo.figure.canvas.callbacks.process("resize_event", ResizeEvent("resize_event", demo.figure.canvas))
    assert demo.figure.texts[0].get_fontsize() == pytest.approx(16 * zoom)
    assert_layout_fits(demo)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"speed": 1}, "no slider 'speed'; choose from rate, taps"),
        ({"rate": 9}, "rate must be a number from 0.0005 to 0.3"),
        ({"rate": "nan"}, "rate must be a number"),
        ({"rate": 0.1, "taps": 2.5}, "taps must be an integer"),
        ({"frequency": 55}, "one of 50, 60"),
    ],
)
def test_set_rejects_invalid_setting_and_keeps_values(settings, message):
    demo = demos.make("eeg")
    initial_values = dict(demo.values)
    with pytest.raises(widrow.WidrowError, match=message):
        demo.set(**settings)
    assert demo.values == initial_values


@pytest.mark.parametrize(
    ("primary", "message"),
    [
        (np.ones(500), "must be a Recording"),
        (widrow.Recording(np.ones(500)), "set fs"),
        (widrow.Recording(np.ones(500), 48_000), "from 100 to 20,000 Hz"),
        (widrow.Recording(np.ones(50), 250), "at least 100 samples"),
        (widrow.Recording(np.ones(500, complex), 250), "must be real"),
    ],
)
def test_make_rejects_invalid_recording(primary, message):
    with pytest.raises(widrow.WidrowError, match=message):
        demos.make("eeg", primary=primary)


@pytest.mark.parametrize("path", sorted(DEMOS_DIRECTORY.glob("*.py")), ids=lambda path: path.name)
def test_demo_module_uses_only_public_api(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            is_private = node.module.startswith("widrow") and not node.module.startswith("widrow.demos")
            assert not node.level and (not is_private or [alias.name for alias in node.names] == ["sanitize_label"])
        elif isinstance(node, ast.Import):
            assert not any(alias.name.startswith("widrow.") for alias in node.names)
        elif isinstance(node, ast.Attribute):
            owner = getattr(node.value, "id", None)
            assert owner != "widrow" or node.attr in widrow.__all__
            assert owner == "self" or not node.attr.startswith("_")
