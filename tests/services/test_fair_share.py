"""Whose turn it is on a shared cluster."""

from plait.services.fair_share import Claim, Contention

TOTAL = {"CPU": 8, "GPU": 2}
CPU, GPU = {"CPU": 1}, {"CPU": 1, "GPU": 1}


def waiting(wanted, short, nodes, since=0, **held):
    return Claim(owner="bob", held=held, wanted=wanted, short={short}, nodes=nodes, since=since)


def beside(other, since=5, **held):
    return Contention(TOTAL, Claim(owner="ada", held=held, since=since), [other])


def test_the_smaller_share_goes_first_and_then_the_longer_wait():
    assert beside(waiting(CPU, "CPU", {"a"}, since=9), CPU=7).reserved(CPU) == {"a"}
    assert not beside(waiting(CPU, "CPU", {"a"}, CPU=5), CPU=2).reserved(CPU)
    assert beside(waiting(CPU, "CPU", {"a"}, since=1, CPU=3), CPU=3).reserved(CPU)
    assert not beside(waiting(CPU, "CPU", {"a"}, since=9, CPU=3), CPU=3).reserved(CPU)


def test_a_wait_for_a_gpu_keeps_no_cpu_from_others():
    contention = beside(waiting(GPU, "GPU", {"a"}), CPU=2, GPU=2)
    assert contention.reserved(GPU) and not contention.reserved(CPU)
    assert contention.has_room(CPU) and not contention.has_room(GPU)


def test_a_training_gives_way_only_where_that_helps_and_is_fair():
    other = waiting(GPU, "GPU", {"a"}, since=3)
    assert beside(other, CPU=2, GPU=2).owed(GPU, {"a"}, waiting_since=3) == other
    assert not beside(other, CPU=2, GPU=2).owed(GPU, {"a"}, waiting_since=2)
    assert not beside(other, CPU=2, GPU=2).owed(GPU, {"mac"}, 3)
    assert not beside(other, CPU=3, GPU=2).owed(CPU, {"a"}, 3)
    assert not beside(other, CPU=1, GPU=1).owed(GPU, {"a"}, 3)


def test_holders_are_named_for_what_is_wanted():
    contention = beside(Claim(owner="bob's lm", held={"CPU": 2, "GPU": 2}), CPU=6)
    assert contention.holders(CPU) == "bob's lm holds 2 CPU; this launch holds 6 CPU"
