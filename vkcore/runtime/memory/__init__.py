"""The owners of memory that outlives a call: weights, mutable buffers, and the tensors that callers hold."""
