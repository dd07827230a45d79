"""NRRD and MetaImage, through SimpleITK."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from medtta.data.io.files import check_size, parsing, suffix_of
from medtta.data.io.volume import LPS_TO_RAS, Grid, Volume

_KIND = "NRRD or MetaImage"
_ORIENTATION_FIELD = re.compile(
    rb"^(space directions:|(TransformMatrix|Orientation|Rotation) *=)", re.MULTILINE
)
_COLOUR_KIND = re.compile(rb"^kinds:.*\bRGBA?-color", re.MULTILINE)


@dataclass(frozen=True)
class Segment:
    """Where 3D Slicer stored one structure."""

    name: str
    layer: int
    value: int


def read_itk(path: Path) -> Volume:
    with parsing(path, _KIND):
        reader = _reader(path)
        check_size(path, (*reader.GetSize(), reader.GetNumberOfComponents()))
        image = reader.Execute()
        with path.open("rb") as file:
            header = file.read(2**16)
        grid = _grid_of(image, header)
    voxels = sitk.GetArrayFromImage(image)
    if image.GetNumberOfComponentsPerPixel() > 1:
        voxels = np.moveaxis(voxels, -1, 0)
    channels = voxels.reshape(-1, *grid.shape[::-1]).transpose(0, 3, 2, 1)
    colour, flat = _COLOUR_KIND.search(header) is not None, image.GetDimension() == 2
    channels = channels[:3] if colour else channels
    return Volume(channels, grid, path, suffix_of(path), pictures=flat, colour=colour)


def read_segments(path: Path) -> list[Segment]:
    """The segments of a file that 3D Slicer wrote; none for any other file."""
    with parsing(path, _KIND):
        reader = _reader(path)
        fields = {key: reader.GetMetaData(key) for key in reader.GetMetaDataKeys()}
        segments: list[Segment] = []
        while (name := fields.get(f"Segment{len(segments)}_Name")) is not None:
            # Before Slicer 4.11, each segment had a binary layer to itself.
            layer = fields.get(f"Segment{len(segments)}_Layer", len(segments))
            value = fields.get(f"Segment{len(segments)}_LabelValue", 1)
            segments.append(Segment(name, int(layer), int(value)))
        return segments


def write_itk(channels: np.ndarray, grid: Grid, path: Path) -> None:
    dimensions = 2 if grid.shape[2] == 1 and not grid.oriented else 3
    voxels = channels.T if dimensions == 3 else channels.T[0]
    several = len(channels) > 1
    image = sitk.GetImageFromArray(voxels if several else voxels[..., 0], isVector=several)
    affine, steps = LPS_TO_RAS @ grid.affine, grid.steps[:dimensions]
    image.SetSpacing(steps.tolist())
    image.SetOrigin(affine[:dimensions, 3].tolist())
    image.SetDirection((affine[:dimensions, :dimensions] / steps).ravel().tolist())
    try:
        sitk.WriteImage(image, str(path), useCompression=True)
    except RuntimeError as error:
        raise OSError("SimpleITK could not finish the file") from error


def _reader(path: Path) -> sitk.ImageFileReader:
    reader = sitk.ImageFileReader()
    reader.SetImageIO("MetaImageIO" if suffix_of(path) in (".mha", ".mhd") else "NrrdImageIO")
    reader.SetFileName(str(path))
    reader.ReadImageInformation()
    return reader


def _grid_of(image: sitk.Image, header: bytes) -> Grid:
    stored = image.GetDimension()
    spatial = min(stored, 3)
    steps = np.array(image.GetSpacing()[:spatial])
    affine = np.eye(4)
    direction = np.reshape(image.GetDirection(), (stored, stored))
    affine[:spatial, :spatial] = direction[:spatial, :spatial] * steps
    affine[:spatial, 3] = image.GetOrigin()[:spatial]
    # ITK reports LPS for a header that says nothing, so ask the header itself.
    oriented = spatial == 3 and _ORIENTATION_FIELD.search(header) is not None
    measured = oriented or bool((steps != 1).any())
    return Grid((*image.GetSize(), 1)[:3], LPS_TO_RAS @ affine, measured, oriented)
