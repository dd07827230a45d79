from dataclasses import dataclass

import torch
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor
from torch.nn import functional

from medtta.adapter.base import Fraction, FrozenAdapter, Settings
from medtta.adapter.calibration import Calibration
from medtta.adapter.reference import Gap, Reference, appended
from medtta.adapter.state_file import Fields
from medtta.models.network import Network
from medtta.models.windows import Patches, TensorCase, masks_among

_WINDOWS_PER_STEP = {2: 4, 3: 1}  # by the network's spatial dimensions
_GOLDEN_RATIO = 0.618  # steps of this share visit a case's slices evenly
_KNOTS = 5
_SCALARS = 4  # the shading's share, the tone curve's exponent, a gain and an offset
_SCALAR_UNITS = (1.0, 0.3, 0.3, 0.3)  # so that one learning rate suits every parameter
# Not the minimum: interpolation overshoots, and a gain field would then shade the air.
_BLACK_QUANTILE = 0.01
_LEAST_MASKED = 0.05  # a share of exact zeros that only masking or padding gives
_TOE = 0.05  # keeps the tone curve's slope finite at black
_LATTICE_VOXELS = 2**15
_SHADING_CELLS = 32
_SHADING_BLUR = 2.0  # in cells


class HarmonizeSettings(Settings):
    steps: PositiveInt = 20
    """Adam steps of the input fit; half as many once a similar scan gives the start."""
    lr: PositiveFloat = 0.1
    """The input fit's learning rate."""
    penalty: NonNegativeFloat = 0.1
    """The weight of the gain field's mean square."""
    pooling: Fraction = 0.5
    """The share taken from the mean correction of the site's similar scans."""


class Harmonize(FrozenAdapter[HarmonizeSettings]):
    """Corrects each scan's shading and tone until its features' statistics match the source's.

    The weights stay frozen. Unlike `auto`, it corrects every scan, shifted or not.
    """

    summary = "Fits a gain field and tone curve so that feature statistics match the source's"
    needs_layers = True
    Settings = HarmonizeSettings
    search_space = {"penalty": (0.01, 0.1, 1.0), "pooling": (0.0, 0.5)}
    whole_case = True

    @classmethod
    def wanted_calibration(cls, settings: HarmonizeSettings) -> frozenset[str]:
        return frozenset({"statistics"})

    def setup(self) -> None:
        self.fit = InputFit(self.network, self.calibration, self.settings, self.name)
        self.learns = self.settings.pooling > 0

    def stored_fields(self) -> Fields:
        return {**super().stored_fields(), **self.fit.recent.stored_fields()}

    def keeps_network(self) -> bool:
        return type(self) is Harmonize

    def look(self, case: TensorCase) -> TensorCase:
        return self.fit.corrected(case, self.fit.reference.gap_of(case))


class InputFit:
    """Minimises the mean over norm layers of (|Δmean| + |Δstd|) / source std, by a `Correction`."""

    def __init__(
        self, network: Network, calibration: Calibration, settings: HarmonizeSettings, method: str
    ) -> None:
        self.reference = Reference(network, calibration, method)
        self.recent = RecentFits(network.device)
        self._settings = settings
        self._windows = _WINDOWS_PER_STEP[network.spatial_dims]

    def corrected(self, case: TensorCase, gap: Gap) -> TensorCase:
        correction, steps = Correction(case), self._settings.steps
        similar = self.recent.like(gap)
        if self._settings.pooling and len(similar):
            own = self._fit(correction, similar.mean(0), -(-steps // 2))
            used = own.lerp(torch.cat([similar, own[None]]).mean(0), self._settings.pooling)
        else:
            own = used = self._fit(correction, correction.identity(), steps)
        if own.isfinite().all():
            self.recent.add(gap, own)
        return correction.applied(used)

    @torch.enable_grad()
    def _fit(self, correction: "Correction", start: Tensor, steps: int) -> Tensor:
        parameters = start.clone().requires_grad_()
        optimizer = torch.optim.Adam([parameters], self._settings.lr)
        for step in range(steps):
            indices = correction.case.windows.spread(
                self._windows, (0.5 + step * _GOLDEN_RATIO) % 1
            )
            gap = self.reference.gap([correction.applied(parameters).inputs(indices)])
            optimizer.zero_grad()
            (gap.size() + self._settings.penalty * correction.unevenness(parameters)).backward()
            optimizer.step()
        return parameters.detach()


class RecentFits:
    """The corrections that earlier scans needed."""

    def __init__(self, device: torch.device) -> None:
        self.gaps = torch.empty(0, device=device)
        self.fits = torch.empty(0, device=device)

    def stored_fields(self) -> Fields:
        return {"corrections.gaps": self.gaps, "corrections.fits": self.fits}

    def like(self, gap: Gap) -> Tensor:
        """The fits of scans whose gaps point the same way, since a folder may mix scanners."""
        if not len(self.fits):
            return self.fits
        return self.fits[(self.gaps * gap.values).sum((1, 2)) > 0]

    def add(self, gap: Gap, fit: Tensor) -> None:
        self.gaps, self.fits = appended(self.gaps, gap.values), appended(self.fits, fit)


class Correction:
    """A small, smooth, monotone correction of a scan's intensities.

    For each channel, with u its height above black in standard deviations:

        y = exp(field − κ·shading) · ((u + ε)^γ − ε^γ)

    `field` is bicubic between 5×5 knots, and `shading` is the scan's own blurred log brightness.
    All slices share both. y then takes the scan's mean and deviation back, with a gain and offset.
    A flat channel or a mask stays as it is, and so do zeros that preprocessing put above black.
    """

    def __init__(self, case: TensorCase) -> None:
        self.case = case
        self._stride = case.lattice_stride(_LATTICE_VOXELS)
        self._lattice = case.to_device(case.volume[..., :: self._stride, :: self._stride])
        values = self._lattice.movedim(1, -1).flatten(0, -2)
        zeros = (values == 0).float().mean(0) > _LEAST_MASKED
        masked = zeros & (values.quantile(_BLACK_QUANTILE, 0) < 0)
        flat = values.amin(0) == values.amax(0)
        self._fixed = _Fixed(masked, flat | masks_among(values.T))
        inside = ~self._fixed(values)
        self._weights = inside / inside.sum(0).clamp_min(1)
        self._black = values.where(inside, torch.nan).nanquantile(_BLACK_QUANTILE, 0).nan_to_num()
        self._mean, variance = self._moments(values)
        self._std = variance.sqrt().where(variance > 0, 1)
        self._shading = self._blurred_brightness()

    def identity(self) -> Tensor:
        """The (channels, parameters) that change nothing."""
        return self._mean.new_zeros(len(self._mean), _KNOTS**2 + _SCALARS)

    @staticmethod
    def unevenness(parameters: Tensor) -> Tensor:
        return parameters[:, :-_SCALARS].square().mean()

    def applied(self, parameters: Tensor) -> "CorrectedCase":
        knots = parameters[None, :, :-_SCALARS].unflatten(2, (_KNOTS, _KNOTS))
        scalars = parameters[:, -_SCALARS:] * parameters.new_tensor(_SCALAR_UNITS)
        share, log_gamma, log_gain, offset = scalars.T
        size = self._shading.shape[1:]
        field = functional.interpolate(knots, size, mode="bicubic", align_corners=True)[0]
        gains = (field - share[:, None, None] * self._shading).exp()
        curve = _Curve(self._black, self._std, log_gamma.exp())
        gains = gains.movedim(0, -1)
        sampled = curve(self._lattice.movedim(1, -1)) * gains[:: self._stride, :: self._stride]
        mean, variance = self._moments(sampled.flatten(0, -2))
        scale = log_gain.exp() * self._std / (variance + 1e-12).sqrt()
        shift = self._mean + offset * self._std - scale * mean
        return CorrectedCase(
            **vars(self.case), curve=curve, gains=gains * scale, shift=shift, fixed=self._fixed
        )

    def _moments(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Of the lattice's (N, C) values that a correction may change."""
        mean = (self._weights * values).sum(0)
        return mean, (self._weights * (values - mean).square()).sum(0)

    def _blurred_brightness(self) -> Tensor:
        """(C, H, W). Black and masked voxels do not count, so a background casts no shadow."""
        sums = torch.zeros((), device=self.case.device)
        for part in self.case.volume.split(8):
            values = self.case.to_device(part).movedim(1, -1)
            height = ((values - self._black) / self._std).relu() * ~self._fixed(values)
            sums = sums + torch.stack([height, height > 0]).flatten(1, -4).sum(1).movedim(-1, 1)
        cells = torch.arange(_SHADING_CELLS, device=sums.device)
        blur = (-((cells[:, None] - cells) / _SHADING_BLUR).square() / 2).exp()
        total, count = blur @ functional.adaptive_avg_pool2d(sums, _SHADING_CELLS) @ blur
        brightness = ((total + 1e-3) / (count + 1e-3) + _TOE).log()
        brightness -= brightness.mean((1, 2), keepdim=True)
        return functional.interpolate(brightness[None], sums.shape[2:], mode="bilinear")[0]


@dataclass(frozen=True)
class _Fixed:
    """Which values a correction leaves alone, by channel."""

    masked: Tensor
    flat: Tensor

    def __call__(self, channels_last: Tensor) -> Tensor:
        return self.flat | (self.masked & (channels_last == 0))


@dataclass(frozen=True)
class _Curve:
    black: Tensor
    unit: Tensor
    gamma: Tensor

    def __call__(self, channels_last: Tensor) -> Tensor:
        height = (channels_last - self.black) / self.unit
        toned = ((height.relu() + _TOE).log() * self.gamma).exp() - _TOE**self.gamma
        return toned + height.clamp_max(0)


@dataclass(frozen=True)
class CorrectedCase(TensorCase):
    """Corrects each window as it is read, so the scan is never in memory twice."""

    curve: _Curve
    gains: Tensor  # (H, W, C)
    shift: Tensor  # (C,)
    fixed: _Fixed

    def inputs(self, indices: Tensor) -> Tensor:
        rows, columns, channels = self.gains.shape
        values = super().inputs(indices).unflatten(1, (-1, channels)).movedim(2, -1)
        if not isinstance(self.windows, Patches):
            return self._corrected(values, self.gains).movedim(-1, 2).flatten(1, 2)
        # Cutting a map of pixel numbers the same way tells where each value lies; 0 is padding.
        numbers = torch.arange(1, rows * columns + 1).view(rows, columns)
        pixels = self.to_device(self.windows.inputs(numbers.expand_as(self.volume[:, :1]), indices))
        gains = functional.embedding((pixels - 1).relu(), self.gains.reshape(-1, channels))
        corrected = self._corrected(values, gains) * (pixels > 0)[..., None]
        return corrected.movedim(-1, 2).flatten(1, 2)

    def image(self) -> Tensor:
        whole = torch.empty_like(self.volume)
        for part, target in zip(self.volume.split(8), whole.split(8), strict=True):
            values = self.to_device(part).movedim(1, -1)
            target.copy_(self._corrected(values, self.gains).movedim(-1, 1))
        return whole

    def _corrected(self, values: Tensor, gains: Tensor) -> Tensor:
        return values.where(self.fixed(values), self.curve(values) * gains + self.shift)
