"""The Kalman filter for weights that follow a random walk."""

from typing import Unpack

from widrow.filters.rls import LeastSquaresFilter
from widrow.filters.settings import FilterOptions, Setting
from widrow.filters.workspace import Workspace
from widrow.validation import validate_real


class Kalman(LeastSquaresFilter):
    """The Kalman filter (Kalman, 1960) for weights that follow a random walk, with white measurement noise in `d`.

    It converges as fast as RLS, at the same cost. Its covariance grows additively, not by a factor, so its weights are
    more stable while the input is weak. Only the ratios between the three variances matter.

    Parameters
    ----------
    taps
        The number of weights. `delays`, `bias`, `weights` and `record_every` are as for every `Filter`.
    drift
        The process noise: the variance of each weight's change in one sample; 0 for a fixed path. By default it is
        scaled to each input's level, for a memory of 1,000 samples, or 16 for each tap if that is more.
    noise
        The variance of the measurement noise in `d`.
    uncertainty
        The prior variance of each weight. By default it is scaled to each input's level.
    safeguards
        Bound the covariance, and zero weights that cause an error burst. Without them this is the textbook recursion.
    """

    drift = Setting(lambda drift: None if drift is None else validate_real("drift", drift))
    noise = Setting(lambda noise: validate_real("noise", noise, exclusive_minimum=True))
    uncertainty = Setting(
        lambda value: None if value is None else validate_real("uncertainty", value, exclusive_minimum=True)
    )

    def __init__(
        self,
        taps: int | None = None,
        drift: float | None = None,
        *,
        noise: float = 1,
        uncertainty: float | None = None,
        safeguards: bool = True,
        **options: Unpack[FilterOptions],
    ) -> None:
        super().__init__(taps, **options)
        self.drift = drift
        self.noise = noise
        self.uncertainty = uncertainty
        self.safeguards = safeguards

    def _configure_workspace(self, workspace: Workspace) -> None:
        workspace.configure_safeguards(self.safeguards)
        workspace.set_fields(
            forgetting=1, inverse_forgetting=1, delta=self.noise / self.uncertainty if self.uncertainty else 0
        )
        relative_process_noise = self._get_default_memory(self.taps) ** -2 if self.drift is None else 0
        workspace.set_fields(
            has_process_noise=self.drift != 0,
            process_noise=(self.drift or 0) / self.noise,
            relative_process_noise=relative_process_noise,
        )
        super()._configure_workspace(workspace)
