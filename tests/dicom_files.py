"""Small DICOM series and contours on disk."""

import numpy as np
import pytest

pydicom = pytest.importorskip("pydicom")

from pydicom.uid import ExplicitVRLittleEndian, MRImageStorage, generate_uid  # noqa: E402

# The name lacks its caret and the date is malformed, so that the libraries would quote both.
IDENTIFIERS = {
    "PatientName": "Secretname",
    "PatientID": "SECRETID42",
    "PatientBirthDate": "1SECRET1",
    "AccessionNumber": "SECRETACC",
}


def dataset(**values):
    result = pydicom.Dataset()
    with pydicom.config.disable_value_validation():
        result.update(values)
    return result


def save(path, sop_class, **values):
    path.parent.mkdir(parents=True, exist_ok=True)
    common = {"SOPClassUID": sop_class, "SOPInstanceUID": generate_uid(), **IDENTIFIERS}
    file = dataset(**{key: value for key, value in (common | values).items() if value is not None})
    file.file_meta = pydicom.dataset.FileMetaDataset()
    file.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
    file.save_as(path, enforce_file_format=True)
    return path


def write_series(folder, heights=(0, 2, 4), *, prefix="IM", each=lambda index: {}, **values):
    """Slices of 6 rows and 8 columns, in files whose names run against the slice order."""
    voxels = np.arange(len(heights) * 48, dtype=np.uint16).reshape(-1, 6, 8)
    shared = {
        "Modality": "MR",
        "StudyInstanceUID": "1.2.3",
        "SeriesInstanceUID": generate_uid(),
        "FrameOfReferenceUID": "1.2.3.4",
        "SeriesNumber": 1,
        "ImageOrientationPatient": [1, 0, 0, 0, 1, 0],
        "PixelSpacing": [0.5, 1],
        "SliceThickness": 2,
        "Rows": 6,
        "Columns": 8,
        "SamplesPerPixel": 1,
        "PhotometricInterpretation": "MONOCHROME2",
        "BitsAllocated": 16,
        "BitsStored": 12,
        "HighBit": 11,
        "PixelRepresentation": 0,
    }
    for index, height in enumerate(heights):
        own = {"ImagePositionPatient": [10, 20, height], "PixelData": voxels[index].tobytes()}
        name = f"{prefix}{len(heights) - index}"
        save(folder / name, MRImageStorage, **(shared | own | values | each(index)))
    return voxels


def square(low, high, height):
    """A contour around the voxels from `low` to `high`, in both columns and rows."""
    sides = (low - 0.5, high + 0.5)
    corners = [(sides[a], sides[b]) for a, b in ((0, 0), (0, 1), (1, 1), (1, 0))]
    points = [value for x, y in corners for value in (10 + x, 20 + y / 2, height)]
    return dataset(ContourGeometricType="CLOSED_PLANAR", ContourData=points)


def write_rtstruct(path, structures, frame="1.2.3.4"):
    numbered = list(enumerate(structures, 7))
    return save(
        path,
        pydicom.uid.RTStructureSetStorage,
        Modality="RTSTRUCT",
        StructureSetROISequence=[
            dataset(ROINumber=number, ROIName=name, ReferencedFrameOfReferenceUID=frame)
            for number, name in numbered
        ],
        ROIContourSequence=[
            dataset(ReferencedROINumber=number, ContourSequence=structures[name])
            for number, name in numbered
        ],
    )
