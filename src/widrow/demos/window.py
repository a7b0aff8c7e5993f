"""The window of every demonstration: a title, a caption, panels, a status line, and sliders."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Self

import matplotlib.pyplot as plt
from matplotlib.axes import Axes
from matplotlib.text import Text
from matplotlib.widgets import Button, Slider

import widrow
from widrow.demos.common import BLUE
from widrow.demos.controls import ChoiceControl, RangeControl

WIDTH_INCHES = 10
HEIGHT_INCHES = 6
_SLIDER_ROW_HEIGHT = 0.045  # fraction of the figure height, for each row of two sliders


class Demo:
    """A figure whose sliders redraw it. Margins are fixed, since a layout engine would slow every redraw.

    Attributes
    ----------
    figure
        The Matplotlib figure.
    values
        The current value of each slider, by name.
    status
        The status line under the panels, which reports the results.
    """

    def __init__(self, title: str, caption: str, **controls: RangeControl | ChoiceControl | None) -> None:
        """Create the figure. A control that is None has no slider, as when there is only one channel."""
        self.controls: dict[str, Any] = {name: control for name, control in controls.items() if control}
        self.values = self._get_initial_values()
        self.figure = plt.figure(figsize=(WIDTH_INCHES, HEIGHT_INCHES), dpi=110)
        manager = self.figure.canvas.manager
        if manager:
            manager.set_window_title(f"widrow: {title}")
        self.figure.text(0.02, 0.975, title, size=16, weight="bold", va="top")
        self.figure.text(0.02, 0.92, caption, size=11, va="top")
        self._sliders_top = 0.02 + _SLIDER_ROW_HEIGHT * -(-len(self.controls) // 2)
        self._status_text = self.figure.text(
            0.02, self._sliders_top + 0.02, "", size=11.5, weight="bold", parse_math=False
        )
        self.sliders = {name: self._create_slider(name, index) for index, name in enumerate(self.controls)}
        self.reset = Button(self.figure.add_axes((0.91, 0.94, 0.07, 0.045)), "Reset", useblit=False)
        self.reset.on_clicked(lambda _: self.set(**self._get_initial_values()).figure.canvas.draw_idle())
        self._zoom = 1.0
        # The canvas references bound methods weakly; the lambda is a strong reference to this object and its widgets.
        self.figure.canvas.mpl_connect("resize_event", lambda _: self._scale_text())

    def create_panels(self, layout: str, widths: Sequence[float] | None = None, **options: Any) -> list[Axes]:
        """Create axes in a mosaic such as "AB;AC", and return them in the order of their letters."""
        left_margin, row_spacing = (
            (0.115, 0.45) if options.get("sharex") else (0.09, 0.6)
        )  # space for tick labels in any units
        margins = {"left": left_margin, "right": 0.98, "top": 0.82, "bottom": self._sliders_top + 0.16, "wspace": 0.28}
        axes_by_letter = self.figure.subplot_mosaic(
            layout, width_ratios=widths, gridspec_kw=margins | {"hspace": row_spacing}, **options
        )
        for axes in axes_by_letter.values():
            axes.yaxis.set_major_formatter("{x:g}")  # the legend would cover the offset text
        return [axes_by_letter[letter] for letter in sorted(axes_by_letter)]

    def connect_redraw(self, redraw: Callable[..., str]) -> Self:
        """Call `redraw` with the sliders' values, now and whenever one moves. It returns the status line."""
        self._redraw = redraw
        return self.set()

    def set(self, /, **settings: Any) -> Self:
        """Move sliders by name, and redraw the figure."""
        unknown_names = [name for name in settings if name not in self.controls]
        if unknown_names:
            raise widrow.WidrowError(f"there is no slider {unknown_names[0]!r}; choose from {', '.join(self.controls)}")
        values = self.values | {
            name: self.controls[name].validate_value(name, raw_value) for name, raw_value in settings.items()
        }
        self._status_text.set_text(self._redraw(**values))
        self.values = values
        self._update_sliders()
        return self

    @property
    def status(self) -> str:
        return self._status_text.get_text()

    def __repr__(self) -> str:
        return f"<Demo at {', '.join(f'{name}={value!r}' for name, value in self.values.items())}: {self.status}>"

    def _get_initial_values(self) -> dict[str, Any]:
        return {name: control.initial for name, control in self.controls.items()}

    def _create_slider(self, name: str, index: int) -> Slider:
        control = self.controls[name]
        row, column = divmod(index, 2)
        axes = self.figure.add_axes(
            (0.17 + 0.49 * column, self._sliders_top - _SLIDER_ROW_HEIGHT * (row + 1), 0.25, 0.04)
        )
        slider = Slider(
            axes, control.label, 0, 1, valinit=control.compute_position(control.initial), color=BLUE, initcolor="none"
        )
        slider.valtext.set_x(1.05)
        slider.label.set_x(-0.05)
        slider.drawon = False
        slider.on_changed(functools.partial(self._handle_drag, name))
        return slider

    def _handle_drag(self, name: str, position: float) -> None:
        value = self.controls[name].compute_value(position)
        if value == self.values[name]:
            self._update_sliders()
        else:
            self.set(**{name: value})
        self.figure.canvas.draw_idle()

    def _update_sliders(self) -> None:
        for name, slider in self.sliders.items():
            slider.eventson = False
            slider.set_val(self.controls[name].compute_position(self.values[name]))
            slider.valtext.set_text(self.controls[name].format_value(self.values[name]))
            slider.eventson = True

    def _scale_text(self) -> None:
        """Scale all text with the window, so that it is legible on a projector and fits a small screen."""
        zoom = min(self.figure.get_figwidth() / WIDTH_INCHES, self.figure.get_figheight() / HEIGHT_INCHES)
        for text in {*self.figure.findobj(Text)}:
            text.set_fontsize(float(text.get_fontsize()) * zoom / self._zoom)
        for axes in self.figure.axes:
            axes.tick_params(labelsize=10 * zoom)
        self._zoom = zoom
