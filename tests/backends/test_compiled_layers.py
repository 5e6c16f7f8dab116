"""PyTorch's compiled layers and its threads. Unless a test says so, no C++ is generated."""

import os
import shutil
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch

from plait.ops import Init, parameter
from plait.ops import tensor as T
from plait.ops.catalogue import objectives
from plait.ops.catalogue.control import repeat
from plait.ops.catalogue.probability import dropout
from plait.ops.catalogue.projection import linear
from plait.ops.sizes import symbol
from plait.ops.tracing import trace
from plait.ops.types import TensorType
from tests.backends.devices import CPU
from tests.backends.training import learner_for, text, train

IDS = TensorType("int64", (symbol("batch"), symbol("time")))


@pytest.fixture
def programs(monkeypatch):
    """Each graph that is handed to `torch.compile`, which traces both passes but builds nothing."""
    found, compile = [], partial(torch.compile, backend="aot_eager")

    def traced(flat, options, **settings):
        found.append(flat)
        return compile(flat, **settings)

    monkeypatch.setattr(torch, "compile", traced)
    return found


def tower(layers):
    def layer(x):
        # Lowering makes the ramp once, in the first layer.
        ramp = T.cast(T.arange(x.shape[1]), "float32")[:, None] / 10
        return x + dropout(T.tanh(linear.at("mix")(x + ramp, out_features=4)), p=0.2)

    def model(tokens, targets):
        table = parameter("table", (7, 4), Init(std=1.0))
        x = repeat.at("layers")(T.take(table, tokens), count=layers, body=layer)
        return {"loss": objectives.language_model(x @ table.swap(), targets).loss}

    return trace(model, {"tokens": IDS, "targets": IDS}, training=True)


@pytest.mark.parametrize(("layers", "recompute"), [(9, False), (3, True)])
def test_all_equal_layers_run_one_program(programs, layers, recompute):
    eager, compiled = (
        learner_for(CPU, tower(layers), "adamw", compiled=on, options={"recompute": recompute})
        for on in (False, True)
    )
    batches = [text(0), text(1)]
    assert train(compiled, batches) == pytest.approx(train(eager, batches), rel=1e-6)
    assert len(programs) == 1
    train(compiled, [text(2, lengths=(3, 5))])
    assert len(programs) == 2
    assert not torch.are_deterministic_algorithms_enabled()


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.mark.long
@pytest.mark.skipif(not shutil.which("g++"), reason="compiling for the host needs g++")
def test_compiled_threads_add_up_a_lookup_s_gradient_in_one_order(
    two_threads, tmp_path, monkeypatch
):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))

    def model(tokens, targets):
        x = T.tanh(T.take(parameter("table", (7, 64), Init(std=1.0)), tokens))
        return {"loss": objectives.language_model(x, targets).loss}

    graph = trace(model, {"tokens": IDS, "targets": IDS}, training=True)
    learner = learner_for(CPU, graph, "sgd", compiled=True)
    batch = text(0, lengths=[4096] * 16)
    first, *again = (learner.accumulate([batch], 0)[0]["gradient.table"] for _ in range(8))
    assert all(np.array_equal(first, gradient) for gradient in again)
    # On a busy machine the threads may never meet, so the generated code is read too.
    kernels = [file.read_text() for file in tmp_path.rglob("*.cpp")]
    assert kernels and not any("atomic_add" in kernel for kernel in kernels)


@pytest.mark.slow
def test_a_process_that_gains_threads_computes_as_one_that_started_with_them():
    program = """if True:
        import torch
        from plait.backends.torch.internals import use_threads
        use_threads(2)
        x = torch.ones(2, 2, 64, 32)
        torch.nn.functional.scaled_dot_product_attention(x, x, x)
        print("threads", torch.get_num_threads())
    """

    def choices(threads):
        """MKL prints, for each product, its mode and how many threads it set it up for."""
        env = {**os.environ, "OMP_NUM_THREADS": threads, "MKL_VERBOSE": "1"}
        words = subprocess.check_output([sys.executable, "-c", program], env=env, text=True).split()
        return {word for word in words if word.startswith(("Dyn:", "NThr:"))}, words[-1]

    assert choices("1") == choices("2")
