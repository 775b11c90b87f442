"""Tensor subclasses, such as torchao's quantized weights, and shards that have FSDP2's gather hooks."""
