"""Model directories, neural network architectures and the inference runtime."""
