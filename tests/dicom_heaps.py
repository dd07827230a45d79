"""Series in memory, to be spoilt before they are saved. Arrays are (slices, rows, columns)."""

from copy import deepcopy
from itertools import count

import numpy as np
from dicom_files import dataset, pydicom

uid = pydicom.uid
_names = count()


def voxels(slices, seed=0, size=(6, 8)):
    return np.random.default_rng(seed).integers(1, 999, (slices, *size), np.int16)


def slices_of(array, heights=None, **header):
    """An axial MR series, numbered from 1. A value of None leaves its attribute out."""
    shared = {
        "SOPClassUID": uid.MRImageStorage,
        "Modality": "MR",
        "PatientID": "7",
        "PatientName": "Test^Case",
        "StudyInstanceUID": "1.2.3",
        "SeriesInstanceUID": "1.2.3.5",
        "FrameOfReferenceUID": "1.2.3.4",
        "SeriesNumber": 2,
        "ImageType": ["ORIGINAL", "PRIMARY"],
        "ImageOrientationPatient": [1, 0, 0, 0, 1, 0],
        "PixelSpacing": [1, 1],
        "SliceThickness": 3,
    }
    files = []
    for index, height in enumerate(3 * np.arange(len(array)) if heights is None else heights):
        own = {"InstanceNumber": index + 1, "ImagePositionPatient": [0, 0, float(height)]}
        file = dataset(**{k: v for k, v in (shared | own | header).items() if v is not None})
        file.set_pixel_data(array[index], "MONOCHROME2", 16)
        files.append(file)
    return files


def enhanced(array, heights, **header):
    """One multi-frame file."""
    flat = dict.fromkeys(["ImageOrientationPatient", "ImagePositionPatient", "PixelSpacing"])
    (file,) = slices_of(array[:1], SOPClassUID=uid.EnhancedMRImageStorage, **flat | header)
    file.set_pixel_data(array, "MONOCHROME2", 16)
    file.SharedFunctionalGroupsSequence = [
        dataset(
            PlaneOrientationSequence=[dataset(ImageOrientationPatient=[1, 0, 0, 0, 1, 0])],
            PixelMeasuresSequence=[dataset(PixelSpacing=[1, 1])],
        )
    ]
    file.PerFrameFunctionalGroupsSequence = [
        dataset(PlanePositionSequence=[dataset(ImagePositionPatient=[0, 0, height])])
        for height in heights
    ]
    return file


def copy_of(file, *, new_uid=True, **header):
    copy = deepcopy(file)
    copy.update(header | ({"SOPInstanceUID": uid.generate_uid()} if new_uid else {}))
    return copy


def saved(folder, files):
    """Their paths, in the order given, which the names do not follow."""
    folder.mkdir(parents=True, exist_ok=True)
    paths = [folder / f"{next(_names) * 7919 % 100003}.dcm" for _ in files]
    for file, path in zip(files, paths, strict=True):
        file.save_as(path, enforce_file_format=True)
    return paths
