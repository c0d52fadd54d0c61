"""Record CartPole rollouts as a flat, D4RL-style HDF5 file.

    python examples/record.py --policy expert --episodes 20 --seed 0 -o expert.hdf5

The expert balances the pole until the time limit, so its episodes end in timeouts. The random
policy drops it, so its episodes end in terminals. The same options give the same bytes.
"""

import argparse
from pathlib import Path

import gymnasium
import h5py
import numpy as np

ENV_ID = "CartPole-v1"
DTYPES = {
    "observations": np.float32,
    "actions": np.int64,
    "rewards": np.float32,
    "next_observations": np.float32,
    "terminals": bool,
    "timeouts": bool,
}
# On the cart's position and speed, and the pole's angle and angular speed.
GAINS = np.array([0.1, 0.3, 3.0, 1.0])


def expert(observation, rng):
    """Push the cart the way the pole is falling."""
    return int(GAINS @ observation > 0)


def random(observation, rng):
    return int(rng.integers(2))


POLICIES = {"expert": expert, "random": random}


def steps(policy, episodes, seed):
    """Yield each step's values, in the order of `DTYPES`."""
    rng = np.random.default_rng(seed)
    with gymnasium.make(ENV_ID) as env:
        for _ in range(episodes):
            observation, _ = env.reset(seed=int(rng.integers(2**31)))
            terminal = timeout = False
            while not (terminal or timeout):
                action = policy(observation, rng)
                following, reward, terminal, timeout, _ = env.step(action)
                yield observation, action, reward, following, terminal, timeout
                observation = following


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--policy", choices=POLICIES, required=True)
    parser.add_argument("--episodes", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("-o", "--output", type=Path, required=True)
    options = parser.parse_args()
    if options.episodes < 1 or options.seed < 0:
        parser.error("--episodes must be at least 1, and --seed at least 0")

    columns = zip(*steps(POLICIES[options.policy], options.episodes, options.seed), strict=True)
    options.output.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(options.output, "w") as file:
        for (name, dtype), values in zip(DTYPES.items(), columns, strict=True):
            file.create_dataset(name, data=np.array(values, dtype), compression="gzip")
        mean = file["rewards"][:].sum() / options.episodes
    print(f"{options.output}: {options.episodes} episodes of {ENV_ID}, mean return {mean:.1f}")


if __name__ == "__main__":
    main()
