import numpy as np
import torch

from medtta.methods.note import BalancedReservoir, slice_classes


def survivors(stream, capacity, seed=0):
    """When each item still held had arrived."""
    reservoir, generator = BalancedReservoir(capacity), torch.Generator().manual_seed(seed)
    for time, label in enumerate(stream):
        reservoir.offer(torch.tensor([time]), label, generator)
    return reservoir.batch().flatten().tolist()


def test_everything_is_kept_while_there_is_room():
    assert sorted(survivors([2, 0, 0], capacity=5)) == [0, 1, 2]


def test_a_sorted_stream_ends_class_balanced_and_uniform_in_time():
    stream = np.repeat([0, 1, 2], [48, 12, 24])
    runs = np.array([survivors(stream.tolist(), 6, seed) for seed in range(150)])
    assert (np.sort(stream[runs]) == [0, 0, 1, 1, 2, 2]).all()
    kept = np.bincount(runs.ravel(), minlength=len(stream))
    for label in range(3):
        by_quarter = kept[stream == label].reshape(4, -1).sum(1)
        assert np.abs(by_quarter - 75).max() < 26  # 3.5 standard deviations


def test_a_rare_class_is_never_evicted_for_a_common_one():
    assert 0 in survivors([1] + [0] * 200, capacity=4)


def test_items_are_copies_cropped_about_their_centres():
    reservoir, generator = BalancedReservoir(3), torch.Generator()
    wide, tall = torch.arange(5.0).view(1, 1, 5), torch.arange(9.0).view(1, 3, 3)
    reservoir.offer(wide, 0, generator)
    reservoir.offer(tall, 0, generator)
    wide.zero_()
    assert reservoir.batch().tolist() == [[[[1, 2, 3]]], [[[3, 4, 5]]]]


def test_a_slices_class_is_its_rarest_structure():
    labels = torch.tensor([[0, 0, 0, 0], [1, 1, 1, 0], [1, 2, 2, 0], [0, 0, 0, 2]])
    assert slice_classes(labels.view(4, 1, 2, 2), classes=3) == [0, 1, 2, 2]
    overlapping = torch.stack([labels > 0, labels == 2], 1).to(torch.uint8)
    assert slice_classes(overlapping.view(4, 2, 2, 2), classes=2) == [0, 1, 2, 2]
