"""Models and file formats of PyTorch."""
