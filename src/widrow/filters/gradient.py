"""The base class of LMS-type filters, which supply a scalar gain to the look-ahead kernel."""

import abc

from widrow.filters.base import Filter
from widrow.filters.runner import FilterDesign
from widrow.filters.workspace import get_layout
from widrow.kernels.lookahead import GainRule, KernelVariant, make_gradient_rule
from widrow.validation import DType, validate_real

_MAX_BLOCK_KERNEL_LEAK = 0.25  # fraction per sample


def validate_leak(leak: float) -> float:
    return validate_real("leak", leak, 0, 1)


class GradientFilter(Filter):
    """A filter whose update is `weights = (1 - leak) * weights + gain * conj(regressor)`."""

    @abc.abstractmethod
    def _get_gain_rule(self) -> GainRule:
        """Return the rule that computes the gain."""

    def _make_design(self, channel_count: int, dtype: DType) -> FilterDesign:
        leak = self._settings.get("leak", 0)
        # The block kernel divides by (1 - leak) ** block_length, which approaches zero for a large leak.
        layout = get_layout(self._delays, channel_count, self._has_bias, prefer_planar=leak <= _MAX_BLOCK_KERNEL_LEAK)
        gain_rule = self._get_gain_rule()
        rule = make_gradient_rule(gain_rule, KernelVariant(layout.is_planar, len(layout.runs) == 1, leak > 0), dtype)
        return FilterDesign(layout, rule, dtype, gain_rule.get_rule_state_size(len(layout.runs), layout.size))
