"""Classes and modules that are named by strings, so that they load lazily, must exist under those names."""

import importlib
import pkgutil

import numpy as np
import pytest

import widrow
from widrow.io.formats import Format
from widrow.plots.dispatch import _PLOT_MODULES


@pytest.mark.parametrize(("class_name", "module_name"), _PLOT_MODULES.items())
def test_plot_entry_names_defining_module_of_class(class_name, module_name):
    subject_class = pkgutil.resolve_name(class_name)
    assert f"{subject_class.__module__}.{subject_class.__qualname__}" == class_name
    assert callable(importlib.import_module(f"widrow.plots.{module_name}").draw_figure)


@pytest.mark.parametrize("file_format", Format)
def test_format_module_has_reader_and_writer(file_format):
    module = file_format.import_module()
    assert callable(module.open_file)
    assert callable(module.write_blocks)


def test_plot_draws_forecast(rng):
    forecast = widrow.predict(rng.standard_normal(200)).forecast(3, level=0.8)
    line = widrow.plot(forecast, managed=False).axes[1].lines[-1]
    assert line.get_label() == "forecast, 80%"
    np.testing.assert_array_equal(line.get_data(), [[200, 201, 202], forecast.values])


def test_plot_draws_learning_curve(rng):
    x, noise = rng.standard_normal((2, 500))
    curve = widrow.learning_curve(widrow.LMS(2, mu=0.02), x, x + 0.1 * noise)
    expected_line, minimum_line = widrow.plot(curve, managed=False).axes[0].lines
    np.testing.assert_allclose(expected_line.get_ydata(), 10 * np.log10(curve.error_power))
    assert minimum_line.get_ydata()[0] == pytest.approx(-20, abs=1)


def test_every_public_result_class_has_plot():
    result_classes = [cls for name in widrow.__all__ if "The result of" in (cls := getattr(widrow, name)).__doc__[:20]]
    assert len(result_classes) >= 8
    assert {f"{cls.__module__}.{cls.__qualname__}" for cls in result_classes} <= _PLOT_MODULES.keys()
