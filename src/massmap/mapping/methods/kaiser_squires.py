"""The direct inversion of Kaiser & Squires (1993)."""

from massmap.core.fourier import fft
from massmap.core.lensing import invert_shear_modes
from massmap.core.maps import MassMap, ShearMap
from massmap.mapping.methods.method import Method


def kaiser_squires(shear: ShearMap) -> MassMap:
    """Invert the shear directly, by Fourier transform, for the E and B modes of the convergence.

    Masked pixels count as zero shear. The grid is taken as periodic, and nothing is smoothed.
    """
    return invert_shear_modes(fft(shear.gamma))


METHOD = Method("KS", kaiser_squires, is_convolution=True)
