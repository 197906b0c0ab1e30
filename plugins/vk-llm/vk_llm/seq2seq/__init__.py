"""Encoder-decoder models: one program whose methods `encode` and `decode` share the cross-attention cache."""
