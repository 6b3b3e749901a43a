"""Loading of weights files."""

import pytest
import torch

from pupilmark import PupilmarkError
from pupilmark_train.weights import (
    load_weights,
)


def test_pickle_file_is_rejected_without_unpickling(tmp_path):
    class SideEffectOnUnpickle:
        def __reduce__(self):
            return (tmp_path / "unpickled").touch, ()

    torch.save(SideEffectOnUnpickle(), tmp_path / "weights.pt")
    with pytest.raises(PupilmarkError, match=r"weights\.pt: cannot be read as weights"):
        load_weights(tmp_path / "weights.pt", "landmarks")
    assert not (tmp_path / "unpickled").exists()
