import pytest

CODE = """
import torch
from torch import nn

print("importing")

class Legacy(nn.Module):
    def __init__(self, width=200_000):
        super().__init__()
        self.weight = nn.Parameter(torch.Tensor(width, width))
        nn.init.xavier_uniform_(self.weight)

    def forward(self, source):
        return source.cuda() @ self.weight

def number():
    return 3
"""


@pytest.fixture
def script(tmp_path):
    (tmp_path / "net.py").write_text(CODE)
    return tmp_path / "net.py"


def test_a_file_builds_with_no_weights_even_when_written_for_cuda(cli, script):
    document = cli("summary", f"{script}:Legacy", "--input_size", "2", "200000", "--json").json
    assert (document["parameters"], document["mult_adds"]) == (200_000**2, 2 * 200_000**2)


def test_a_module_path_takes_arguments(cli):
    flags = ["--set", "in_features=4", "--set", "out_features=8", "--set", "bias=False", "--input_size", "1,5,4"]
    assert cli("summary", "torch.nn:Linear", *flags, "--json").json["mult_adds"] == 160


@pytest.mark.parametrize(
    ("ending", "message"),
    [
        (":legacy", "Did you mean Legacy"),
        (":number", "must return a torch.nn.Module"),
        ("", "Say what builds the model"),
    ],
)
def test_a_wrong_factory_is_explained(cli, script, ending, message):
    outcome = cli("summary", f"{script}{ending}")
    assert (outcome.status, outcome.out) == (2, "")
    assert message in outcome.err
