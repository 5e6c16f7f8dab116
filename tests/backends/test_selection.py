import subprocess
import sys

import numpy as np
import pytest

from plait.backends.call import call
from plait.backends.choice import BackendChoice
from plait.backends.selection import require, traits_of
from plait.errors import InputError
from tests.backends.devices import BACKENDS, host


def python(code):
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


@pytest.mark.parametrize(
    ("name", "device", "way_out"),
    [
        ("cuda", None, "backend=cpu"),
        ("metal", None, "backend.device=cpu"),
        ("xla", "gpu", "backend.device=cpu"),
        ("xla", "tpu", "backend.device=cpu"),
    ],
)
def test_an_absent_device_is_refused_with_the_way_out(name, device, way_out):
    if BackendChoice(name=name, device=device).label in BACKENDS:
        pytest.skip("this machine has it")
    if name == "xla":
        host("xla")
    with pytest.raises(InputError, match=way_out) as refusal:
        call("math.softmax", np.ones(2, np.float32), backend=name, device=device)
    assert refusal.value.exit_status == 2


@pytest.mark.parametrize(("name", "module"), [("xla", "jax"), ("metal", "mlx")])
def test_an_absent_framework_is_refused_with_what_to_install(name, module, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(InputError, match=rf"pip install 'plait\[{name}\]'"):
        require(BackendChoice(name=name, device="cpu"))


@pytest.mark.parametrize(("name", "device"), [("cpu", "gpu"), ("cuda", "cpu"), ("metal", "tpu")])
def test_a_device_that_the_backend_cannot_use_is_refused(name, device):
    with pytest.raises(InputError, match=f"{name} cannot use a {device}; choose backend="):
        call("math.softmax", np.ones(2), backend=name, device=device)


def test_a_primitive_that_lacks_a_type_is_refused_when_compiling():
    with pytest.raises(InputError, match=r"(?s)has no add for uint32.*int64"):
        call("math.add", np.ones(2, np.uint32), np.ones(2, np.uint32))


def test_checking_a_choice_imports_no_framework():
    host("xla"), host("metal")
    loaded = python(
        "import sys\n"
        "from plait.backends.choice import BackendChoice\n"
        "from plait.backends.selection import require, traits_of\n"
        "for name in ('cpu', 'xla', 'metal'):\n"
        "    require(choice := BackendChoice(name=name, device='cpu')), traits_of(choice)\n"
        "print(*sys.modules)"
    )
    heavy = {"torch", "jax", "mlx", "ray", "mlflow", "hydra", "omegaconf", "datasets"}
    assert not heavy.intersection(loaded)


def test_xla_has_64_bit_types_without_switching_them_on_for_the_program():
    host("xla")
    jnp = pytest.importorskip("jax.numpy")
    before = jnp.arange(2).dtype
    assert call("math.add", np.array([2**40]), 1, backend="xla").tolist() == [2**40 + 1]
    assert jnp.arange(2).dtype == before


@pytest.mark.parametrize("option", ["tf32", "flex_attention"])
def test_an_option_of_cuda_is_in_the_key_and_refused_elsewhere(option):
    assert BackendChoice(name="cuda").key == "cuda/gpu"
    assert BackendChoice(name="cuda", **{option: True}).key == f"cuda/gpu+{option}"
    with pytest.raises(ValueError, match=f"{option} is for backend=cuda, not xla"):
        BackendChoice(name="xla", device="gpu", **{option: True})


def test_tf32_is_on_only_while_it_is_asked_for(monkeypatch):
    import torch

    from plait.backends.torch.backend import TorchBackend

    flags = torch.backends.cudnn, torch.backends.cuda.matmul
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "a GPU")
    for options in ({"tf32": True}, {}):
        TorchBackend(traits_of(BackendChoice(name="cuda", **options)))
        assert [module.allow_tf32 for module in flags] == [bool(options)] * 2
