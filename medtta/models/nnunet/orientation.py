"""The order in which an nnU-Net's training scans were stored, which its plans do not record."""

import logging
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import cast

import nibabel as nib
import SimpleITK as sitk
from nibabel.filebasedimages import ImageFileError

from medtta.data.io.files import ITK, NIFTI, suffix_of
from medtta.data.io.volume import Axes, Volume
from medtta.errors import InputError
from medtta.models.loaded import read_description
from medtta.models.nnunet.folder import DATASET

log = logging.getLogger(__name__)

AS_STORED = Axes((0, 1, 2))
RECORDED = "training_orientations"
"""The key in a commissioned dataset.json that stands in for the validation masks."""
_NATIVE = "To take every scan as it is stored, as nnU-Net does, set `orientation: native`."
_BY_CONVERTER = "for axial scans, usually LPS from SimpleITK and LAS from dcm2niix"


class TrainingOrientation:
    """For the readers that never turn a scan."""

    def __init__(self, folder: Path, stated: str | None) -> None:
        self._folder, self._stated = folder, stated
        self._first: str | None = None

    def turn(self, volume: Volume) -> Axes:
        """Unless the config says otherwise, a scan stays as it is stored, as in nnU-Net."""
        if self._stated is None and volume.grid.oriented:
            self._check(volume)
        if self._stated is None or self._stated == "native":
            return AS_STORED
        require_orientation(volume, self._stated)
        return Axes.towards(volume.grid, self._stated)

    @cached_property
    def known(self) -> list[str]:
        """Training leaves a mask of each validation scan, with that scan's geometry."""
        found = set(read_description(self._folder / DATASET).get(RECORDED, ()))
        for file in self._folder.glob("fold_*/validation/*"):
            with suppress(OSError, EOFError, RuntimeError, ImageFileError):
                found.add(_orientation_of(file))
        return sorted(filter(None, found))

    def _check(self, volume: Volume) -> None:
        """Headers may be made up, since nnU-Net ignores them, so only the user can settle it."""
        stored, known = volume.grid.orientation, " or ".join(self.known)
        if volume.grid.nifti_geometry is None and volume.mask_suffix not in ITK:
            example = f"{known}, by its validation masks" if known else _BY_CONVERTER
            raise InputError(
                f"{volume.path}: is DICOM, which nnU-Net does not read, and converters store "
                "voxels in different orders. Under `model`, set `orientation` to that of the "
                f"training scans: {example}."
            )
        if known and stored not in self.known:
            raise InputError(
                f"{volume.path}: is stored as {stored}, but this nnU-Net's validation masks show "
                f"that it was trained on {known}. To turn scans that way, set `orientation: "
                f"{self.known[0]}` under `model`. {_NATIVE}"
            )
        if known or stored == self._first:
            return
        if self._first:
            raise InputError(
                f"{volume.path}: is stored as {stored} and an earlier scan as {self._first}, so "
                "one of them would reach this nnU-Net flipped or turned. Under `model`, set "
                f"`orientation` to that of the training scans. {_NATIVE}"
            )
        self._first = stored
        log.info(
            "As in nnU-Net, scans reach the network as they are stored, which is %s. If the "
            "training scans were stored otherwise, set `orientation` under `model`.",
            stored,
        )


def require_orientation(volume: Volume, wanted: str) -> None:
    if not volume.grid.oriented:
        raise InputError(
            f"{volume.path}: the header has no orientation, so the scan cannot be turned to "
            f"{wanted}. Repair the header or, if the voxels are stored as in training, set "
            "`orientation: native` under `model`."
        )


def itk_header(file: Path) -> sitk.ImageFileReader:
    reader = sitk.ImageFileReader()
    reader.SetFileName(str(file))
    reader.ReadImageInformation()
    return reader


def itk_orientation(direction: tuple[float, ...]) -> str:
    return sitk.DICOMOrientImageFilter_GetOrientationFromDirectionCosines(direction)


def _orientation_of(file: Path) -> str:
    if suffix_of(file) in NIFTI:
        image = cast(nib.Nifti1Image, nib.load(file))
        placed = image.header["sform_code"] or image.header["qform_code"]
        return "".join(nib.aff2axcodes(image.affine)) if placed else ""
    if suffix_of(file) in ITK and (header := itk_header(file)).GetDimension() == 3:
        return itk_orientation(header.GetDirection())
    return ""
