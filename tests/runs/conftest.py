import pytest
import torch


@pytest.fixture
def one_thread():
    """As in the workers, since the order in which threads add up can change the last bit."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
