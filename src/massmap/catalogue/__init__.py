"""Galaxies to shear: columns, selection, calibration, binning and tiling."""
