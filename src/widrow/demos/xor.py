"""A Madaline trained on exclusive or, which is not linearly separable."""

import numpy as np
from matplotlib.colors import ListedColormap

import widrow
from widrow.demos.common import BLUE, ORANGE, add_legend, add_line, compute_boundary_points
from widrow.demos.controls import ChoiceControl, RangeControl
from widrow.demos.window import Demo

CORNERS = np.array([[-1.0, -1], [-1, 1], [1, -1], [1, 1]])
TARGETS = np.array([-1, 1, 1, -1])
GRID = np.stack(np.meshgrid(*[np.linspace(-2, 2, 200)] * 2), axis=-1)
MAX_UNIT_COUNT = 8
MAX_ATTEMPT_COUNT = 20


def build_demo() -> Demo:
    demo = Demo(
        "Madaline learns XOR",
        "Each hidden Adaline defines one line; no single line separates the classes, but their combination does.",
        units=RangeControl("Hidden units", minimum=1, maximum=MAX_UNIT_COUNT, initial=2),
        epochs=RangeControl("Max epochs", minimum=1, maximum=200, initial=60, is_logarithmic=True),
        rule=ChoiceControl("Rule", options=("I", "II", "III"), initial="II"),
        seed=RangeControl("Random seed", minimum=0, maximum=20, initial=0),
    )
    input_axes, error_axes = demo.create_panels("AB")
    colormap = ListedColormap([ORANGE, BLUE])
    regions = input_axes.imshow(
        [[0]], colormap, vmin=-1, vmax=1, alpha=0.25, extent=(-2, 2, -2, 2), origin="lower", aspect="auto"
    )
    input_axes.plot(*CORNERS[TARGETS > 0].T, "o", color=BLUE, markersize=13, label="inputs differ")
    input_axes.plot(*CORNERS[TARGETS < 0].T, "s", color=ORANGE, markersize=13, label="inputs agree")
    boundary_lines = [
        add_line(input_axes, "--", "0.2", None if unit else "hidden unit") for unit in range(MAX_UNIT_COUNT)
    ]
    input_axes.set(
        xlabel="First input", ylabel="Second input", xlim=(-2, 2), ylim=(-2, 2), xticks=[-1, 1], yticks=[-1, 1]
    )
    error_line = add_line(error_axes, ".-", "black", "best attempt")
    error_axes.set(xlabel="Epoch", ylabel="Misclassified corners", ylim=(-0.2, 4.2), yticks=range(5))
    error_axes.locator_params("x", integer=True)
    add_legend(input_axes, markerscale=0.6)
    add_legend(error_axes)

    def redraw_panels(units: int, epochs: int, rule: str, seed: int) -> str:
        network = widrow.Madaline((units,), rule, epochs=epochs, attempts=MAX_ATTEMPT_COUNT, random_state=seed).fit(
            CORNERS, TARGETS
        )
        regions.set_data(network.predict(GRID.reshape(-1, 2)).reshape(GRID.shape[:2]))
        for boundary_line, weights, bias in zip(
            boundary_lines, network.coefs_[0].T, network.intercepts_[0], strict=False
        ):
            boundary_line.set_data(*compute_boundary_points(weights, bias))
        for unused_line in boundary_lines[units:]:
            unused_line.set_data([], [])
        error_counts = 4 * network.error_curve_
        error_line.set_data(np.arange(1, len(error_counts) + 1), error_counts)
        error_axes.set_xlim(0, len(error_counts) + 1)
        if network.converged_:
            return f"All 4 corners are correct, at attempt {network.n_attempts_}."
        remedy = "one line cannot separate them" if units == 1 else "allow more epochs or units"
        correct_count = np.sum(network.predict(CORNERS) == TARGETS)
        return f"{correct_count} of 4 corners are correct after {MAX_ATTEMPT_COUNT} attempts: {remedy}."

    return demo.connect_redraw(redraw_panels)
