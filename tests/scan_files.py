"""Small scans on disk, written by the formats' own libraries."""

from itertools import permutations, product

import nibabel as nib
import numpy as np
import SimpleITK as sitk
from PIL import Image

ORIENTATIONS = [
    "".join(code) for axes in permutations(("LR", "AP", "SI")) for code in product(*axes)
]
AFFINE = np.array([[0.8, 0, 0, -20], [0, 1.1, 0, 7], [0, 0, 2.5, 31], [0, 0, 0, 1]])


def noise(*shape, seed=0):
    return np.random.default_rng(seed).integers(1, 250, shape).astype(np.uint8)


def nifti(path, array=None, affine=AFFINE):
    path.parent.mkdir(parents=True, exist_ok=True)
    nib.Nifti1Image(noise(6, 5, 4) if array is None else array, affine).to_filename(path)
    return path


def picture(path, array=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(noise(5, 6) if array is None else array).save(path, **options)
    return path


def reoriented(image, code):
    start, end = nib.io_orientation(image.affine), nib.orientations.axcodes2ornt(code)
    return image.as_reoriented(nib.orientations.ornt_transform(start, end))


def oblique_itk(array):
    image = sitk.GetImageFromArray(array)
    image.SetSpacing((0.7, 0.9, 3.0))
    image.SetOrigin((10, 20, 30))
    image.SetDirection(sitk.Euler3DTransform((0, 0, 0), 0.2, -0.1, 1.3).GetMatrix())
    return image


def in_ras(array, affine):
    """Voxels and affine in one axis order, by nibabel alone, so that files can be compared."""
    image = nib.as_closest_canonical(nib.Nifti1Image(np.asarray(array, np.float64), affine))
    return image.get_fdata(), image.affine
