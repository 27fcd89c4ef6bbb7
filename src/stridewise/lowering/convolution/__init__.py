"""Chooses and sets up a kernel for one convolution. Each candidate has a file here."""
