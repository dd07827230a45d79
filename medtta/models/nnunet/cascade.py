"""A cascade's previous stage. It is part of the preprocessing, and so is never adapted."""

import io
from contextlib import redirect_stdout
from threading import Lock

import numpy as np
import torch
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from torch import Tensor, nn

from medtta.data.io.volume import Volume
from medtta.models.hardware import choose_device
from medtta.models.nnunet.preprocessing import PlannedPreprocess

_ONE_AT_A_TIME = Lock()  # Scans may be prepared in several threads.


class PreviousStage(nn.Module):
    """Runs its network on `device`, while nnU-Net's predictor slides the window on the CPU.

    On a GPU, that predictor would change torch's settings for the whole process.
    """

    def __init__(self, network: nn.Module, preprocess: PlannedPreprocess) -> None:
        super().__init__()
        self.device: str | None = None
        self._networks = [network.eval()]  # In a list, the predictor cannot move it to the CPU.
        self._preprocess = preprocess
        with redirect_stdout(io.StringIO()):
            self._predictor = nnUNetPredictor(
                use_mirroring=False, device=torch.device("cpu"), allow_tqdm=False
            )
        self._predictor.network = self
        self._predictor.configuration_manager = preprocess.configuration
        self._predictor.label_manager = preprocess.labels

    def forward(self, window: Tensor) -> Tensor:
        return self._networks[0](window.to(choose_device(self.device))).cpu()

    def labels(self, volume: Volume) -> np.ndarray:
        self._preprocess.run_on(self.device)
        prepared = self._preprocess.prepare(volume)
        with _ONE_AT_A_TIME:
            self._networks[0].to(choose_device(self.device))
            image = prepared.slices.transpose(0, 1)
            logits = self._predictor.predict_sliding_window_return_logits(image).transpose(0, 1)
        kind = "sigmoid" if self._preprocess.labels.has_regions else "softmax"
        channel_labels = prepared.channel_labels.fitted(kind, logits.shape[1])
        batches = ((at, logits[at].float()) for at in torch.arange(len(logits)).split(8))
        labels = np.zeros(prepared.shape, np.uint8)
        for indices, part in prepared.restore(batches, channel_labels.background):
            labels[indices.numpy()] = channel_labels.decide(part, kind)[:, 0]
        return prepared.on_grid(labels)
