"""The localisers and screen captures that are filed among a series' slices."""

from medtta.data.io.dicom.files import integer, texts
from medtta.data.io.dicom.frames import why_not_parallel
from medtta.data.io.dicom.instances import Instance
from medtta.data.io.dicom.kinds import CAPTURE, LOCALISER, is_secondary_capture, why_not_a_scan

_MOST_UNMARKED = 3
_SAMPLE = 16


def strays_among(images: list[Instance]) -> dict[Instance, str]:
    """What is no slice, and why: by its own header, or else by how it differs from the rest."""
    strays = {image: reason for image in images if (reason := why_not_a_scan(image.header))}
    others = [image for image in images if image.frames and image not in strays]
    placed = [image for image in others if image.frames[0].placed]
    if not placed:
        return strays
    sample = sorted(placed, key=lambda image: image.path)[:: len(placed) // _SAMPLE + 1]
    usual = max(sample, key=lambda image: (_likeness(image, sample), *_traits(image)))
    captures, unmarked = [], {}
    for image in others:
        first = image.frames[0]
        other_class, coloured, secondary = map(bool.__lt__, _traits(image), _traits(usual))
        resized = first.size != usual.frames[0].size
        if not first.placed:
            if other_class or coloured or secondary or resized:
                strays[image] = CAPTURE
        elif other_class or coloured:
            captures.append(image)
        elif not first.faces(usual.frames[0]):
            unmarked[image] = LOCALISER
        elif secondary and resized:
            unmarked[image] = CAPTURE
    # Any more of them could be another volume, which is not for the sorter to drop.
    slices = _places(list(set(placed).difference(captures, unmarked)))
    if _places(captures) < slices:
        strays |= dict.fromkeys(captures, CAPTURE)
    if (count := _places(list(unmarked))) <= _MOST_UNMARKED and 2 * count < slices:
        strays |= unmarked
    return strays


def _likeness(image: Instance, sample: list[Instance]) -> int:
    first = image.frames[0]
    return sum(len(one.frames) for one in sample if not why_not_parallel([first, one.frames[0]]))


def _traits(image: Instance) -> tuple[bool, ...]:
    """What is true of a slice as it was acquired."""
    return (
        not is_secondary_capture(image.header),
        integer(image.header, "SamplesPerPixel") != 3,
        "SECONDARY" not in texts(image.header, "ImageType"),
    )


def _places(images: list[Instance]) -> int:
    """Copies count once."""
    frames = (frame for image in images for frame in image.frames)
    return len({(*frame.position, *frame.directions.ravel()) for frame in frames})
