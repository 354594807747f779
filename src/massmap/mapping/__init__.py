"""Shear to convergence: the methods, and the noise, peaks and mosaics of their maps."""
