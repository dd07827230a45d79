"""Labels that highdicom and pydicom wrote come back with their values, on their scan's grid."""

import numpy as np
import pytest
from contourpy import contour_generator
from dicom_files import dataset, pydicom, square, write_rtstruct, write_series
from numpy.testing import assert_array_equal
from scipy.spatial.transform import Rotation

from medtta.data.io.dicom.seg import write_seg
from medtta.data.io.labels import read_mask
from medtta.data.io.mask import Mask
from medtta.data.io.reading import dicom_series, read_scan
from medtta.errors import InputError
from medtta.evaluation.folders import evaluate

hd = pytest.importorskip("highdicom")

CLASSES = {1: "liver", 2: "spleen", 3: "lesion"}
HEADER = {"PatientName": "A^B", "PatientBirthDate": "", "PatientSex": "", "StudyID": ""}
HEADER |= {"StudyDate": "", "StudyTime": "", "ReferringPhysicianName": ""}


class Scan:
    """A series of random size, spacing and tilt. Arrays are (slices, rows, columns)."""

    def __init__(self, folder, seed):
        self.random = random = np.random.default_rng(seed)
        self.shape = count, rows, columns = tuple(random.integers((5, 7, 7), (7, 14, 14)).tolist())
        axes = Rotation.random(rng=random).as_matrix().T
        spacing = random.uniform(0.6, 3, 3).round(2)
        self.steps, self.origin = axes * spacing[:, None], random.uniform(-200, 200, 3)
        write_series(
            folder,
            range(count),
            Rows=rows,
            Columns=columns,
            PixelData=random.bytes(2 * rows * columns),
            PixelSpacing=[spacing[1], spacing[0]],
            ImageOrientationPatient=axes[:2].ravel().round(8).tolist(),
            each=lambda n: {"ImagePositionPatient": self.place([0, 0, n]).round(5).tolist()},
            **HEADER,
        )
        self.sources = [pydicom.dcmread(folder / f"IM{count - n}") for n in range(count)]
        self.grid = read_scan(folder).grid

    def place(self, voxels):
        return self.origin + np.asarray(voxels) @ self.steps

    def seg(self, path, pixels, kind="BINARY", **options):
        tissue = pydicom.sr.codedict.codes.SCT.Tissue
        segments = [
            hd.seg.SegmentDescription(number, name, tissue, tissue, "MANUAL")
            for number, name in CLASSES.items()
        ]
        identity = hd.UID(), 1, hd.UID(), 1, "maker", "model", "1", "1"
        hd.seg.Segmentation(self.sources, pixels, kind, segments, *identity, **options).save_as(
            path
        )
        return path

    def contours(self, inside, through_centres=False):
        """Around each piece and each hole: between the voxels, or through the outermost."""
        contours = []
        for height, plane in enumerate(inside):
            tracer = contour_generator(z=np.pad(plane, 1).astype(float))
            for line in tracer.lines(0.99 if through_centres else 0.5):
                line = line.round() if through_centres else line
                if through_centres:
                    # As OpenCV does, keep only the points at which the direction changes.
                    line = line[np.r_[True, np.diff(line, 2, axis=0).any(axis=1), False]]
                points = self.place(np.c_[line - 1, np.full(len(line), height)]).round(1)
                contours.append(
                    dataset(ContourGeometricType="CLOSED_PLANAR", ContourData=[*points.ravel()])
                )
        return contours


def palette():
    colours = np.uint8([[0, 0, 0], [200, 0, 0], [0, 90, 0], [1, 2, 250]])
    return {
        "palette_color_lut_transformation": hd.PaletteColorLUTTransformation.from_combined_lut(
            colours
        )
    }


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("BINARY", dict),
        ("BINARY", lambda: {"omit_empty_frames": False}),
        ("FRACTIONAL", dict),
        ("FRACTIONAL", lambda: {"transfer_syntax_uid": pydicom.uid.RLELossless}),
        ("LABELMAP", dict),
        ("LABELMAP", palette),
    ],
)
def test_every_kind_of_seg_reads_back(tmp_path, seed, kind, options):
    scan = Scan(tmp_path / "scan", seed)
    if kind == "LABELMAP":
        pixels = scan.random.integers(0, 4, scan.shape, np.uint8)
        pixels[[0, 2]] = 0
        expected = [pixels == value for value in CLASSES]
    else:
        pixels = scan.random.choice([0, 0.3, 0.8], (*scan.shape, 3))
        pixels[[0, 2]] = 0
        expected = np.moveaxis(pixels > 0.5, -1, 0)
        pixels = pixels if kind == "FRACTIONAL" else pixels > 0.5
    path = scan.seg(tmp_path / "seg.dcm", pixels, kind, **options())
    mask = read_mask(path, scan.grid, classes={4: "lesion", 5: "liver", 6: "spleen"})
    assert_array_equal([mask.select(value).T for value in (5, 6, 4)], expected)


def test_a_labelmap_may_give_its_background_another_number(tmp_path):
    scan = Scan(tmp_path / "scan", 0)
    pixels = scan.random.integers(0, 4, scan.shape, np.uint8)
    file = pydicom.dcmread(scan.seg(tmp_path / "seg.dcm", pixels, "LABELMAP"))
    file.PixelPaddingValue = 3
    file.SegmentSequence[0].SegmentLabel, file.SegmentSequence[3].SegmentLabel = "lesion", "nothing"
    file.save_as(tmp_path / "seg.dcm")
    mask = read_mask(tmp_path / "seg.dcm", scan.grid, classes=CLASSES)
    assert_array_equal(mask.array.T, np.array([3, 1, 2, 0])[pixels])


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("through_centres", [False, True])
def test_contours_give_back_the_mask_that_they_were_traced_from(tmp_path, seed, through_centres):
    scan = Scan(tmp_path / "scan", seed)
    # From lone voxels and thin lines to solid pieces with holes and islands.
    drawn = [scan.random.random(scan.shape) < share for share in (0.9, 0.6, 0.03)]
    contours = (scan.contours(inside, through_centres) for inside in drawn)
    path = write_rtstruct(tmp_path / "rs.dcm", dict(zip(CLASSES.values(), contours, strict=True)))
    mask = read_mask(path, scan.grid, classes=CLASSES)
    assert_array_equal([mask.select(value).T for value in CLASSES], drawn)


@pytest.mark.parametrize(
    "structures", [{}, {"GTV": []}, {"A": [], "B": []}, {"Body": [square(0, 5, 0)], "GTV": []}]
)
def test_a_structure_without_contours_is_empty(tmp_path, caplog, structures):
    write_series(tmp_path / "scan")
    path = write_rtstruct(tmp_path / "rs.dcm", structures)
    grid = read_scan(tmp_path / "scan").grid
    for numbering in ({"classes": {1: "gtv"}}, {"label_map": {"GTV": 1}}):
        assert_array_equal(read_mask(path, grid, **numbering).array, np.zeros(grid.shape))
    assert not caplog.text


def test_open_lines_are_refused_only_in_a_structure_that_is_used(tmp_path):
    write_series(tmp_path / "scan")
    grid = read_scan(tmp_path / "scan").grid
    line = square(1, 3, 2)
    line.ContourGeometricType = "OPEN_PLANAR"
    structures = {"GTV": [square(1, 3, 0)], "wire": [line], "couch": [square(1, 3, 1)]}
    path = write_rtstruct(tmp_path / "a.dcm", structures)
    assert read_mask(path, grid, classes={1: "gtv"}).array.sum() == 9
    with pytest.raises(InputError, match="wire is drawn with points or open lines"):
        read_mask(path, grid, classes={1: "wire"})


def test_slices_between_sparse_contours_are_unlabelled(tmp_path):
    write_series(tmp_path / "scan", range(0, 16, 2))
    grid = read_scan(tmp_path / "scan").grid
    sparse = [square(1, 3, height) for height in range(0, 16, 4)]
    lesions = [square(n, n, 4 * n) for n in range(4)]
    structures = {"GTV": sparse, "lesions": lesions, "cord": [square(0, 1, 2), square(0, 1, 4)]}
    path = write_rtstruct(tmp_path / "a.dcm", structures)
    unlabelled = read_mask(path, grid, classes={1: "gtv"}).unlabelled
    assert_array_equal(unlabelled, np.broadcast_to([False, True] * 4, grid.shape))
    assert read_mask(path, grid, classes={1: "lesions"}).unlabelled is None
    assert read_mask(path, grid, classes={1: "gtv"}, predicted=True).unlabelled is None
    with pytest.raises(InputError, match="GTV is drawn only on every few slices"):
        read_mask(path, grid, classes={1: "gtv", 2: "cord"})


@pytest.mark.parametrize(("predicted", "dice"), [([2, 3], 4 / 7), ([], 0)])
@pytest.mark.parametrize("kind", ["SEG", "RTSTRUCT"])
def test_a_label_counts_beyond_the_slices_of_a_seg_prediction(tmp_path, kind, predicted, dice):
    scan = Scan(tmp_path / "scan", 0)
    truth, guess = np.zeros((2, *scan.shape), np.uint8)
    truth[:5, 2:5, 2:5] = guess[predicted, 2:5, 2:5] = 1
    if kind == "SEG":
        scan.seg(tmp_path / "truth.dcm", truth)
    else:
        write_rtstruct(tmp_path / "truth.dcm", {"liver": scan.contours(truth)})
    scan.seg(tmp_path / "guess.dcm", guess)
    scores = evaluate(tmp_path / "guess.dcm", tmp_path / "truth.dcm", classes={1: "liver"}).scores
    assert scores["dice"].tolist() == [pytest.approx(dice)]


def test_each_segment_of_our_seg_has_its_own_display_colour(tmp_path):
    scan = Scan(tmp_path / "scan", 0)
    mask = Mask(np.ones(scan.grid.shape, np.uint8), scan.grid)
    classes = {value: f"organ {value}" for value in range(1, 8)}
    write_seg(mask, dicom_series(tmp_path / "scan"), tmp_path / "seg.dcm", classes, "medtta")
    colours = np.array(
        [
            hd.color.CIELabColor.from_dicom_value(segment.RecommendedDisplayCIELabValue).lab
            for segment in pydicom.dcmread(tmp_path / "seg.dcm").SegmentSequence
        ]
    )
    distances = np.linalg.norm(colours[:, None] - colours, axis=-1)[np.triu_indices(7, 1)]
    assert distances.min() > 20 and np.hypot(*colours[:, 1:].T).min() > 30
