"""DICOM series in, SEG and RTSTRUCT labels in, SEG out. Needs the `dicom` extra."""
