"""The files that hold weights and state."""

import tempfile
from pathlib import Path

import safetensors
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

from lmloom._training.checkpoints import Checkpoint, Contents

DTYPES = [torch.float64, torch.float32, torch.bfloat16, torch.int64, torch.uint8, torch.bool]
FORMS = st.tuples(st.sampled_from(DTYPES), st.lists(st.integers(0, 3), max_size=3))


@given(st.dictionaries(st.text("aé/.", min_size=1), FORMS, max_size=5))
def test_the_library_reads_a_file_that_was_written_tensor_by_tensor(forms):
    tensors = {
        k: (9 * torch.rand(shape)).to(dtype).transpose(0, -1) for k, (dtype, shape) in forms.items()
    }
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "file")
        Contents(tensors, {"note": "ü"}).write(path)
        torch.testing.assert_close(safetensors.torch.load_file(path), tensors, rtol=0, atol=0)
        with safetensors.safe_open(path, framework="pt") as file:
            assert file.metadata()["note"] == "ü"


def test_any_tree_of_state_comes_back_the_same():
    shared = torch.arange(3)
    tree = {0: (1.5, [shared, shared]), "tensor": None, "dict": {"a": float("inf")}}
    Contents.of(torch.nn.Module(), tree).write(Path("file"))
    assert repr(Checkpoint(Path("file")).state()) == repr(tree)
