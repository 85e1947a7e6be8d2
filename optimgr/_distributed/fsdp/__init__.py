"""FSDP2, which `fully_shard` applies."""
