"""`vmap`, control flow, `shard_map` and placement, for hi values."""
