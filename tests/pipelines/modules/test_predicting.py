"""A user's module predicts through `plait.load`, which also gives the module back."""

import pytest
import torch

import plait
from plait.pipelines.tokenization.codec import Codec
from tests.launching import run_inline
from tests.pipelines.modules.training import TEXT, folder_of


@pytest.mark.long
def test_it_continues_a_prompt_as_the_module_itself_does(choose):
    folder = folder_of(run_inline(*TEXT, choose("nets.Net")))
    model, codec = plait.load(folder, imports=["nets"]), Codec.open(folder)
    net = model.to_torch()
    assert type(net).__name__ == "Net" and not net.training
    following = net(torch.tensor(codec.encode(["the"])))[0, -1].argmax().item()
    assert model.predict(["the"], max_tokens=1)[0]["prediction"] == codec.decode([following])
