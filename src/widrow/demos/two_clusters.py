"""Least-squares classification of two Gaussian clusters, with a one-hot output for each."""

import numpy as np

import widrow
from widrow.demos.common import BLUE, ORANGE, add_legend, add_line, compute_boundary_points
from widrow.demos.controls import RangeControl
from widrow.demos.window import Demo

CLUSTER_CENTERS = np.array([[2.0, 2], [1, -2]])
POINTS_PER_CLUSTER = 300


def build_demo() -> Demo:
    demo = Demo(
        "Two clusters",
        "One-hot outputs sum to 1, so they share a boundary; but they go below 0, so they are not probabilities.",
        spread=RangeControl("Std deviation", minimum=0.1, maximum=1.5, initial=0.6),
        size=RangeControl("Points in B", minimum=30, maximum=POINTS_PER_CLUSTER, initial=POINTS_PER_CLUSTER),
    )
    unit_noise = np.random.default_rng(0).standard_normal((2, POINTS_PER_CLUSTER, 2))

    input_axes, output_axes = demo.create_panels("AB", widths=(3, 2))
    styles = [("o", BLUE, "A"), ("s", ORANGE, "B")]
    cluster_lines = [add_line(input_axes, *style, markersize=3) for style in styles]
    boundary_lines = [
        add_line(input_axes, "-", BLUE, "output A = 0.5", linewidth=4),
        add_line(input_axes, "--", ORANGE, "output B = 0.5", linewidth=2),
    ]
    input_axes.set(xlabel="x", ylabel="y", xlim=(-4.5, 7.5), ylim=(-6, 6))
    output_axes.fill([-1, 2, 2, 0, 0, -1], [-1, -1, 0, 0, 2, 2], color="0.9", label="an output is negative")
    output_lines = [add_line(output_axes, *style, markersize=3) for style in styles]
    output_axes.set(xlabel="Output A", ylabel="Output B", xlim=(-0.7, 1.7), ylim=(-0.7, 1.7))
    add_legend(input_axes, markerscale=2)
    add_legend(output_axes, markerscale=2)

    def redraw_panels(spread: float, size: int) -> str:
        points = np.vstack(
            [CLUSTER_CENTERS[0] + spread * unit_noise[0], CLUSTER_CENTERS[1] + spread * unit_noise[1, :size]]
        )
        classes = np.repeat([0, 1], [POINTS_PER_CLUSTER, size])
        network = widrow.LinearNetwork().fit(points, np.eye(2)[classes])
        outputs = network.predict(points)
        for k in range(2):
            cluster_lines[k].set_data(*points[classes == k].T)
            output_lines[k].set_data(*outputs[classes == k].T)
            boundary_lines[k].set_data(
                *compute_boundary_points(network.coef_[k], np.ravel(network.intercept_)[k] - 0.5)
            )
        accuracy = np.mean(outputs.argmax(axis=1) == classes)
        negative_fraction = np.mean(outputs.min(axis=1) < 0)
        return f"The accuracy is {accuracy:.1%}, and {negative_fraction:.0%} of the points have a negative output."

    return demo.connect_redraw(redraw_panels)
