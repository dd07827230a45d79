"""DICOM series in, and SEG and RTSTRUCT masks in and out. Needs the `dicom` extra."""
