"""Power spectra in files."""

import numpy as np
import pytest
from astropy.io import fits
from astropy.table import Table

from massmap import InputError, Spectrum
from massmap.io.small_tables import read_spectrum

ELL = np.arange(3000.0)
CL = np.r_[0, 0, 4e-10 * (ELL[2:] / 1000) ** -1.2]
SPECTRUM_WRITERS = {
    "image.fits": lambda path: fits.writeto(path, CL),
    "healpy.fits": lambda path: Table({"TEMPERATURE": CL}).write(path),
    "bare.txt": lambda path: np.savetxt(path, np.c_[ELL, CL]),
    "padded.csv": lambda path: np.savetxt(path, np.c_[ELL, CL], delimiter=", "),
    "titled.txt": lambda path: np.savetxt(path, np.c_[ELL, CL], header="Run 2 of 3\nell C_ell"),
    "named.csv": lambda path: Table({"noise": 2 * CL, "C_ell": CL, "ell": ELL}).write(path),
    "a.ecsv": lambda path: Table([ELL, CL]).write(path),
}


@pytest.mark.parametrize("name", SPECTRUM_WRITERS)
def test_spectra_are_read_with_their_zeros(tmp_path, name):
    SPECTRUM_WRITERS[name](tmp_path / name)
    assert read_spectrum(tmp_path / name) == Spectrum(ELL[2:], CL[2:])


@pytest.mark.parametrize("amplitude", [0.01, 1, 10])
def test_a_spectrum_in_another_convention_is_refused(tmp_path, amplitude):
    cl = amplitude * CL
    assert Spectrum(ELL, cl)(1000) == pytest.approx(amplitude * 4e-10, abs=0, rel=1e-9)
    with pytest.raises(InputError, match="rises with ell"):
        Spectrum(ELL, ELL * (ELL + 1) * cl / (2 * np.pi))
    np.savetxt(path := tmp_path / "cl.txt", np.c_[ELL, cl * (10800 / np.pi) ** 2])  # arcmin^2
    with pytest.raises(InputError, match="in steradians"):
        read_spectrum(path)
    np.savetxt(path, np.c_[ELL, cl, 2 * cl])
    with pytest.raises(InputError, match="has 3 columns"):
        read_spectrum(path)


@pytest.mark.parametrize("cell", ["nan", "#DIV/0!", "about 10", ""])
def test_a_bad_first_row_of_a_spectrum_is_not_parsed_as_its_header(tmp_path, cell):
    (path := tmp_path / "cl.csv").write_text(f"ell,cl\n{cell},1e-7\n100,1e-8\n1000,1e-9")
    with pytest.raises(InputError, match=r"ell|starts with #DIV"):
        read_spectrum(path)


def test_a_spectrum_cannot_be_changed():
    cl = np.array([1e-7, 1e-12])
    spectrum = Spectrum([10, 1e5], cl)
    cl *= 2
    with pytest.raises(ValueError, match="read-only"):
        spectrum.cl[0] = 1
    assert spectrum.cl.tolist() == [1e-7, 1e-12]
