"""Keras models, as TensorFlow writes and runs them."""
