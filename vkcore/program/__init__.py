"""The torch-free graph and its file format."""
