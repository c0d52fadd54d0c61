"""Clone the experts of the demo's file, and evaluate the clone in Gymnasium.

    make demo
    python examples/behaviour_cloning.py build/demo/masked.hdf5

The file's observations are normalized and have an absorbing column. `Normalizer` does the same to
each live observation, so the policy sees what it was trained on.
"""

import argparse

import gymnasium
import numpy as np

from offlinekit import OfflinekitError
from offlinekit.training import Normalizer, UniformSampler

ENV_ID = "CartPole-v1"


def train(path, seed):
    """Fit a logistic regression of the action, left or right, by gradient descent."""
    sampler = UniformSampler(path, 256, batches=2000, seed=seed, mask="expert", self_loops=False)
    weights, bias = np.zeros_like(sampler.data[0]["observations"]), 0.0
    for batch in sampler:
        chance_of_right = (1 + np.tanh((batch["observations"] @ weights + bias) / 2)) / 2
        errors = batch["actions"] - chance_of_right
        weights += errors @ batch["observations"] / len(errors)
        bias += errors.mean()
    return lambda observation: int(observation @ weights + bias > 0)


def mean_return(act, episodes, seed):
    total = 0.0
    with gymnasium.make(ENV_ID) as env:
        for episode in range(episodes):
            observation, _ = env.reset(seed=seed + episode)
            terminal = timeout = False
            while not (terminal or timeout):
                observation, reward, terminal, timeout, _ = env.step(act(observation))
                total += reward
    return total / episodes


def main(path, episodes, seed):
    policy, normalizer = train(path, seed), Normalizer.from_file(path)
    rng = np.random.default_rng(seed)
    agents = {
        "random": lambda observation: int(rng.integers(2)),
        "cloned": lambda observation: normalizer.action(
            policy(normalizer.observation(observation))
        ),
    }
    for name, act in agents.items():
        print(f"{name} policy: mean return {mean_return(act, episodes, seed):.1f}")


def run(main, description):
    """Call `main` with the command line's arguments."""
    parser = argparse.ArgumentParser(description=description.splitlines()[0])
    parser.add_argument("path", help="CartPole data, as `make demo` leaves it in masked.hdf5")
    parser.add_argument("--episodes", type=int, default=10, help="how many to evaluate")
    parser.add_argument("--seed", type=int, default=0)
    try:
        main(**vars(parser.parse_args()))
    except OfflinekitError as error:
        parser.exit(1, f"Error: {error}\n")


if __name__ == "__main__":
    run(main, __doc__)
