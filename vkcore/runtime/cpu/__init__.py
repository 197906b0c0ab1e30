"""Runs the ops that are not on the GPU, in this process or in an isolated worker."""
