"""Every command that writes, by name. Each reads `in.hdf5`, and lacks only its `-o`."""

WRITING = {
    "convert": ["convert", "in.hdf5"],
    "shards": ["convert", "in.hdf5", "--shard-size", "1MB"],
    "select": ["select", "in.hdf5", "--top", "90%"],
    "mask": ["mask", "in.hdf5", "--name", "best", "--top", "1"],
    "clean": ["clean", "in.hdf5"],
    "mix": ["mix", "in.hdf5", "in.hdf5"],
    "edit": ["edit", "in.hdf5", "--scale", "rewards=2", "--compression", "lzf"],
    "derive": ["derive", "in.hdf5", "--returns-to-go", "--compression", "gzip"],
    "resample": ["resample", "in.hdf5", "--every", "2"],
    "normalize": ["normalize", "in.hdf5"],
    "absorb": ["absorb", "in.hdf5"],
    "stats": ["stats", "in.hdf5"],
    "report": ["report", "in.hdf5"],
    "run": ["run", "iql", "--set", "data=in.hdf5"],
    **{
        to: ["export", "in.hdf5", "--to", to]
        for to in (
            "dice",
            "d4rl",
            "minari",
            "robomimic",
            "ted",
            "rlds",
            "zarr",
            "aloha",
        )
    },
    **{to: ["export", "in.hdf5", "--to", to, "--fps", "30"] for to in ("lerobot", "lerobot-v2")},
}
