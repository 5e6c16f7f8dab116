import numpy as np
import torch
from scipy import stats

from plait import call
from tests.ops.catalogue.research.oracles import close, gradients, refuses

BOLTZMANN, FREE = "block.energy.boltzmann_distribution", "block.energy.free_energy"
LANGEVIN = "block.energy.langevin_step"
RNG = np.random.default_rng(0)
E = RNG.normal(size=(2, 5))


def test_probability_ratios_follow_energy_differences():
    p = call(BOLTZMANN, E, beta=2)
    close(p / p[:, :1], np.exp(-2 * (E - E[:, :1])))
    close(p.sum(1), [1, 1])
    close(call(BOLTZMANN, E + 1e4, beta=2), p)
    refuses("beta: should be greater than 0", BOLTZMANN, E, beta=0)


def test_free_energy_is_mean_energy_less_entropy():
    p = call(BOLTZMANN, E, beta=2)
    close(call(FREE, E, beta=2), (p * E).sum(1) - stats.entropy(p, axis=1) / 2)
    close(gradients(FREE, E, beta=2)["energies"], p)
    close(call(FREE, E, beta=1e6), E.min(1))


def test_a_langevin_step_with_given_noise():
    close(call(LANGEVIN, E, E**2, 0 * E, step=0.1, beta=3), E - 0.15 * E**2)
    close(call(LANGEVIN, E, 0 * E, E, step=0.25), 1.5 * E)


def test_the_chain_has_the_discretised_stationary_variance():
    x = np.zeros(20_000)
    for seed in range(25):
        x = call(LANGEVIN, x, x, step=0.8, seed=seed)
    assert abs(x.var() * (1 - 0.8 / 4) - 1) < 4 * np.sqrt(2 / len(x))


def test_exactly_weighted_negatives_give_the_likelihood_gradient():
    op, seen = "block.energy.contrastive_phase", np.array([0, 3, 3, 4])
    energies = torch.tensor(E[0], requires_grad=True)
    (-torch.log_softmax(-energies, 0)[seen].mean()).backward()
    p = call(BOLTZMANN, E[0])
    found = gradients(op, E[0, seen], np.full(4, p @ E[0]))
    chained = np.bincount(seen, found["positive"], 5) + found["negative"].sum() * p
    close(chained / 4, energies.grad.numpy())
    close(call(op, *E, positive_weight=2, negative_weight=0.5), 2 * E[0] - 0.5 * E[1])
