"""Four points in two classes: the Widrow-Hoff rule compared with least squares."""

import numpy as np

import widrow
from widrow.demos.common import (
    BLUE,
    DIVERGED_STATUS,
    GRAY,
    ORANGE,
    add_legend,
    add_line,
    compute_adaptation_errors,
    compute_boundary_points,
    has_diverged,
)
from widrow.demos.controls import RangeControl
from widrow.demos.window import Demo

POINTS = np.array([[2.0, 2], [1, -2], [-2, 2], [-1, 1]])
TARGETS = np.array([-1.0, 1, -1, 1])


def build_demo() -> Demo:
    demo = Demo(
        "Four points",
        "A small learning rate converges to the least-squares boundary; a large one adds excess error, or diverges.",
        rate=RangeControl("Learning rate", minimum=0.001, maximum=0.4, initial=0.03, is_logarithmic=True),
        epochs=RangeControl("Epochs", minimum=1, maximum=100, initial=40),
    )
    exact_fit = widrow.Adaline().fit(POINTS, TARGETS)
    min_mse = np.mean((TARGETS - exact_fit.decision_function(POINTS)) ** 2)
    (slope,), intercept = exact_fit.boundary().solved_for(1)

    input_axes, loss_axes = demo.create_panels("AB", widths=(3, 2))
    input_axes.plot(*POINTS[TARGETS > 0].T, "o", color=BLUE, markersize=11, label="target 1")
    input_axes.plot(*POINTS[TARGETS < 0].T, "s", color=ORANGE, markersize=11, label="target -1")
    input_axes.plot([-3, 3], slope * np.array([-3, 3]) + intercept, "--", color=GRAY, label="least squares")
    boundary_line = add_line(input_axes, "-", "black", "Widrow-Hoff", linewidth=2)
    input_axes.set(xlabel="x", ylabel="y", xlim=(-3, 3), ylim=(-3, 3))
    loss_axes.axhline(min_mse, linestyle="--", color=GRAY, label="least squares")
    loss_line = add_line(loss_axes, ".-", "black", "Widrow-Hoff")
    loss_axes.set(xlabel="Epoch", ylabel="Mean squared error", yscale="log", ylim=(0.25, 20))
    loss_axes.set_yticks([0.3, 1, 3, 10], ["0.3", "1", "3", "10"])
    loss_axes.locator_params("x", integer=True)
    add_legend(input_axes, markerscale=0.7)
    add_legend(loss_axes)

    def redraw_panels(rate: float, epochs: int) -> str:
        # With one tap, LMS is the Widrow-Hoff rule on the columns of its input.
        lms = widrow.LMS(1, rate, bias=True, record_every=len(POINTS))
        targets = np.tile(TARGETS, epochs)
        errors = compute_adaptation_errors(lms, np.tile(POINTS, (epochs, 1)), targets)
        outputs = lms.recorded_weights[:, 0] @ POINTS.T + lms.recorded_bias[:, None]
        mse_curve = np.append(1, np.mean((TARGETS - outputs) ** 2, axis=1))
        loss_line.set_data(np.arange(len(mse_curve)), mse_curve)
        loss_axes.set_xlim(0, max(epochs, 5))
        boundary_line.set_data(*compute_boundary_points(lms.weights[0], lms.bias))
        if has_diverged(errors, targets):
            return DIVERGED_STATUS
        correct_count = np.sum(np.sign(outputs[-1]) == TARGETS)
        comparison = f"least squares gives {min_mse:.3f}, with y = {slope:.2g} x + {intercept:.2g}"
        return f"{correct_count} of 4 correct, with an MSE of {mse_curve[-1]:.3f}; {comparison}."

    return demo.connect_redraw(redraw_panels)
