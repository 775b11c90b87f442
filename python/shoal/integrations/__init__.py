"""Adapts other Python libraries to sharded models. None of them is imported unless the program imports it."""
