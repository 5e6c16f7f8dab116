import numpy as np
from scipy.spatial.distance import cdist
from scipy.special import softmax

from plait import call
from tests.ops.catalogue.research.oracles import close, refuses

OP = "block.memory.read_write"
RNG = np.random.default_rng(0)
MEMORY, (WRITE, READ, ADD), ERASE = RNG.normal(size=(5, 4)), RNG.normal(size=(3, 4)), RNG.random(4)


def test_it_equals_its_expansion():
    def address(key, memory):
        return softmax(3 * (1 - cdist([key], memory, "cosine")[0]))

    weights = address(WRITE, MEMORY)
    written = MEMORY * (1 - np.outer(weights, ERASE)) + np.outer(weights, ADD)
    value, memory = call(OP, MEMORY, WRITE, READ, ERASE, ADD, sharpness=3)
    close(memory, written)
    close(value, address(READ, written) @ written)


def test_writing_nothing_keeps_the_memory():
    close(call(OP, MEMORY, WRITE, READ, 0 * ERASE, 0 * ADD).memory, MEMORY)
    refuses("erase must lie between 0 and 1", OP, MEMORY, WRITE, READ, ERASE + 1, ADD)


def test_a_sharp_write_replaces_one_slot_in_each_row():
    slots = np.eye(4)
    value, memory = call(OP, slots, slots[:2], ADD, np.ones(4), ADD, sharpness=1e4)
    close(memory, [np.where(key[:, None] > 0, ADD, slots) for key in slots[:2]])
    close(value, [ADD, ADD])
