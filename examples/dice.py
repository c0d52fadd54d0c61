"""Learn CartPole from the demo's mixture with DemoDICE (Kim et al., 2022), in plain NumPy.

    make demo
    python examples/dice.py build/demo/masked.hdf5

Half of the mixture is random play, and only one expert episode is used as the demonstration.
DemoDICE weighs each step by how much likelier the expert is to take it, and clones with those
weights. Cloning with equal weights is the baseline.
"""

import numpy as np
from behaviour_cloning import mean_return, run

from offlinekit.training import DiceSampler, MixedSampler

DISCOUNT, BATCHES = 0.99, 400


def sigmoid(x):
    return (1 + np.tanh(x / 2)) / 2


def features(*columns):
    """Return 1, the columns and their products in pairs, squashed. Reward and value use these."""
    x = np.column_stack([np.ones(len(columns[0])), *columns])
    first, second = np.triu_indices(x.shape[1])
    return np.tanh(x[:, first] * x[:, second])


def fit_reward(sampler):
    """Tell expert steps from all steps. The logit is the log of the ratio of their densities."""
    weights = 0.0
    for batch in sampler:
        x = features(batch["observations"], 2 * batch["actions"] - 1)
        is_expert = batch["part"] == 0
        weights += 2 * (is_expert - sigmoid((x * weights).sum(axis=1))) @ x / len(x)
    return lambda batch: features(batch["observations"], 2 * batch["actions"] - 1) @ weights


def fit_step_weights(sampler, reward):
    """Minimize (1 - discount) E[v(initial)] + log E[exp(advantage)] over a value function v."""
    value = np.zeros(features(sampler.sample()["observations"]).shape[1])

    def weigh(batch):
        change = DISCOUNT * features(batch["next_observations"]) - features(batch["observations"])
        weights = np.exp(reward(batch) + change @ value)
        return weights / weights.mean(), change

    for batch in sampler:
        weights, change = weigh(batch)
        initial = features(batch["initial_observations"]).mean(axis=0)
        value -= (1 - DISCOUNT) * initial + weights @ change / len(weights)
    return lambda batch: weigh(batch)[0]


def clone(sampler, weigh):
    """Fit the chance of pushing right by a weighted logistic regression."""
    policy = 0.0
    for batch in sampler:
        x = batch["observations"]
        errors = batch["actions"] - sigmoid((x * policy).sum(axis=1))
        policy += 3 * (weigh(batch) * (1 - batch["absorbing"]) * errors) @ x / len(x)
    return policy


def main(path, episodes, seed):
    union = DiceSampler(path, 256, batches=BATCHES, seed=seed)
    demonstration = DiceSampler(path, where="expert and source_episode == 0")
    reward = fit_reward(MixedSampler([demonstration, union], 256, batches=BATCHES, seed=seed))
    policies = {
        "cloned": clone(union, lambda batch: 1.0),
        "DemoDICE": clone(union, fit_step_weights(union, reward)),
    }
    normalizer = union.data.normalizer
    for name, policy in policies.items():

        def act(observation, policy=policy):
            return int(normalizer.observation(observation) @ policy > 0)

        print(f"{name} policy: mean return {mean_return(act, episodes, seed):.1f}")


if __name__ == "__main__":
    run(main, __doc__)
