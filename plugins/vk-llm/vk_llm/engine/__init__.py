"""Continuous batching. `scheduler`, `memory` and `pages` decide, with no device, and `runner` calls the model."""
