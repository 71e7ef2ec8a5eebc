"""Streams and observables."""
