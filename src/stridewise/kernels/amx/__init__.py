"""Convolution in the matrix registers of Intel's AMX."""
