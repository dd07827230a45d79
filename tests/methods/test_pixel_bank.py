import torch
from torch.testing import assert_close

from medtta.adapter.pixels import PixelBank, Pixels


def pixels(*by_class):
    """For each of two classes, a list of (feature, confidence). Absent places look tempting."""
    places = max(map(len, by_class))
    features, p = (
        torch.full((1, 2, places, 2), 99.0),
        torch.tensor([1e-9, 1]).repeat(1, 2, places, 1),
    )
    present = torch.zeros(1, 2, places, dtype=torch.bool)
    for label, entries in enumerate(by_class):
        for place, (feature, confidence) in enumerate(entries):
            features[0, label, place] = torch.tensor(feature)
            p[0, label, place] = torch.tensor([confidence, 1 - confidence]).roll(label)
            present[0, label, place] = True
    return Pixels(features, p.log(), present)


def held(bank, label):
    """The first coordinate of each entry."""
    return sorted(bank.features[0, label, bank.filled[0, label], 0].tolist())


def test_the_entropy_filter_keeps_the_surest_ever_seen_in_each_class():
    bank = PixelBank(2, entropy_filter=True)
    bank.add(pixels([((1, 0), 0.99), ((2, 0), 0.7), ((3, 0), 0.8)], [((4, 0), 0.55)]))
    assert (held(bank, 0), held(bank, 1)) == ([1, 3], [4])
    bank.add(pixels([((5, 0), 0.9), ((6, 0), 0.6)], []))
    assert (held(bank, 0), held(bank, 1)) == ([1, 5], [4])


def test_without_the_filter_the_newest_stay():
    bank = PixelBank(2, entropy_filter=False)
    bank.add(pixels([((0, 0), 0.99)], [((7, 0), 0.9)]))
    for step in (1, 2, 3):
        bank.add(pixels([((step, 0), 0.9 - step / 10)], []))
    assert (held(bank, 0), held(bank, 1)) == ([2, 3], [7])


def test_the_bank_stays_bounded_and_holds_no_graph():
    bank, arriving = PixelBank(4), pixels([((1, 0), 0.9)] * 3, [((0, 1), 0.9)])
    arriving.features.requires_grad_()
    sizes = set()
    for _ in range(10):
        bank.add(arriving)
        sizes.add(sum(buffer.numel() for buffer in bank.buffers()))
    assert len(sizes) == 1
    assert bank.filled.sum(2).tolist() == [[4, 4]]
    assert not any(buffer.requires_grad for buffer in bank.buffers())


def test_a_prototype_is_the_direction_of_its_classs_mean():
    bank = PixelBank(5)
    bank.add(pixels([((3, 0), 0.9), ((0, 4), 0.8)], []))
    prototypes, known = bank.prototypes()
    assert known.tolist() == [[True, False]]
    assert_close(prototypes, torch.tensor([[[0.6, 0.8], [0, 0]]]))
    assert_close(bank.prototypes(of_unit_features=True)[0][0, 0], torch.full((2,), 0.5**0.5))


def test_neighbours_are_by_cosine_from_any_class_and_never_empty_places():
    bank = PixelBank(3)
    bank.add(pixels([((30, 40), 0.9), ((-1, 0), 0.8)], [((0.1, 0), 0.7)]))
    cosines, predictions, exists = bank.nearest(torch.tensor([[[2.0, 0]]]), 10)
    assert_close(cosines[exists], torch.tensor([1, 0.6, -1]))
    assert_close(predictions[exists], torch.tensor([[0.3, 0.7], [0.9, 0.1], [0.8, 0.2]]))
