"""Rounds float weights to packed ones, for `quantize=` and `calibration=`."""
