"""The dataset, and the four ways to change one: `apply`, `assign`, `take` and `join`."""
