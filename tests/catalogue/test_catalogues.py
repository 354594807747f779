"""Columns, cuts, calibration and sign conventions of catalogues."""

import h5py
import numpy as np
import pytest
import truths
from astropy.table import MaskedColumn, Table, vstack
from catalogues import bin_catalogue, build_halo_catalogue, make_map_images, run_command

from massmap import Catalogue, Fields, InputError, ShearMap, Spectrum, map_shear
from massmap.catalogue.galaxies import GalaxyReader
from massmap.io.tables import table as table_module
from massmap.mapping.sign_check import require_consistent_signs


@pytest.fixture
def table(rng):
    return build_halo_catalogue(rng)[0]


@pytest.fixture(scope="module", params=["halo", "cosmos"])
def lensed(request, tmp_path_factory):
    """Return a catalogue with a lensing signal, and its `ShearMap`."""
    if request.param == "cosmos":
        table = Table.read(request.getfixturevalue("data") / "cosmos/catalogue.fits")
    else:
        table = build_halo_catalogue(np.random.default_rng(1))[0]
    return table, bin_catalogue(tmp_path_factory.mktemp("lensed"), table)


def replace_columns(table, **columns):
    return Table({name: table[name] for name in table.colnames} | columns)


def assert_maps_close(a, b):
    np.testing.assert_allclose([a.gamma, a.sigma], [b.gamma, b.sigma], atol=1e-6)


def test_pixels_hold_weighted_means_and_one_shape_noise(rng, tmp_path):
    x, y = rng.integers(0, 5, 300), rng.integers(0, 4, 300)
    e, w = truths.draw_noise(rng, np.full(300, 0.3)), rng.uniform(0.2, 2, 300)
    shear = bin_catalogue(tmp_path, Table({"X": x, "Y": y, "g1": e.real, "g2": e.imag, "W": w}))
    sigma_e = np.sqrt(np.cov(e, aweights=w**2, ddof=0).real / 2)
    for row, column in np.ndindex(4, 5):
        in_pixel = (x == column) & (y == row)
        assert shear.gamma[row, column] == pytest.approx(
            np.average(e[in_pixel], weights=w[in_pixel]), abs=1e-6
        )
        assert shear.sigma[row, column] == pytest.approx(
            sigma_e * np.linalg.norm(w[in_pixel]) / w[in_pixel].sum()
        )


def test_flat_positions_give_the_map_of_ra_and_dec(rng, tmp_path):
    table, _ = build_halo_catalogue(rng, 150, 0)
    flat = replace_columns(table, x_arcmin=-60 * (table["ra"] - 150), y_arcmin=60 * table["dec"])
    flat.remove_columns(["ra", "dec"])
    celestial, flat_images = make_map_images(tmp_path, table), make_map_images(tmp_path, flat)
    np.testing.assert_allclose(flat_images["KAPPA_E"], celestial["KAPPA_E"], atol=1e-3)
    y, x = np.unravel_index(flat_images["SNR"].argmax(), flat_images["SNR"].shape)
    np.testing.assert_allclose(flat_images["WCS"].pixel_to_world_values(x, y), [-6.93, 4], atol=0.6)


def test_unusable_rows_and_the_scale_of_weights_change_nothing(table, tmp_path, capsys):
    invalid = replace_columns(table[:3], e1=[np.nan, 0.5, 0.5], weight=[1, 0, 0], ra=[150, 10, 200])
    contaminated = vstack([invalid, replace_columns(table, weight=1e-3 * table["weight"])])
    clean, images = make_map_images(tmp_path, table), make_map_images(tmp_path, contaminated)
    for name in ("KAPPA_E", "STD"):
        np.testing.assert_allclose(images[name], clean[name], atol=1e-6)
    assert "3 dropped" in capsys.readouterr().out


def test_calibration_options_undo_their_biases(table, tmp_path):
    biased = replace_columns(table, e1=1.1 * table["e1"] + 0.01, e2=1.1 * table["e2"] - 0.02)
    clean = make_map_images(tmp_path, table)
    for option in (["--m", 0.1], ["--response", 1.1]):
        images = make_map_images(tmp_path, biased, *option, "--offset", 0.01, -0.02)
        np.testing.assert_allclose(images["KAPPA_E"], clean["KAPPA_E"], atol=1e-6)
        np.testing.assert_allclose(images["STD"], clean["STD"], atol=1e-6)


def test_cuts_and_a_redshift_range_select_rows(table, rng, tmp_path):
    z = rng.choice([0.1, 0.3, 0.4, 0.5, 0.6], len(table)).astype(np.float32)
    flags = rng.integers(0, 2, len(table))
    selected = bin_catalogue(
        tmp_path, replace_columns(table, Z_B=z, flags=flags), cuts=("FLAGS==0",), z_range=(0.3, 0.5)
    )
    assert_maps_close(
        selected, bin_catalogue(tmp_path, table[(flags == 0) & (z > 0.35) & (z < 0.55)])
    )
    with pytest.raises(InputError, match="is not like"):
        bin_catalogue(tmp_path, table, cuts=("__import__('os')",))


def test_ambiguous_columns_are_listed_and_an_option_resolves_them(table, tmp_path):
    both = replace_columns(table, gamma1=0 * table["e1"])
    with pytest.raises(InputError, match="e1 could be e1, gamma1"):
        bin_catalogue(tmp_path, both)
    assert_maps_close(
        bin_catalogue(tmp_path, both, columns={"e1": "E1"}), bin_catalogue(tmp_path, table)
    )
    table.rename_column("weight", "lensfit_weight")
    with pytest.raises(InputError, match="weight could be lensfit_weight"):
        bin_catalogue(tmp_path, table)


def test_radians_are_converted_if_stated_and_refused_if_not(table, tmp_path):
    radians = replace_columns(table, ra=np.radians(table["ra"]), dec=np.radians(table["dec"]))
    for pixel in (1.0, 0.1):
        with pytest.raises(InputError, match="--position-unit"):
            bin_catalogue(tmp_path, radians, pixel)
    radians["ra"].unit = radians["dec"].unit = "rad"
    assert_maps_close(bin_catalogue(tmp_path, radians), bin_catalogue(tmp_path, table))


def build_survey_columns(name, t, rng):
    """Return the table in a survey's format, preceded by five rows that its selection rejects."""
    n = len(t) + 5
    ra, dec, g1, g2, w = (np.r_[t[c][:5] + 0.1, t[c]] for c in t.colnames)
    is_selected = np.arange(n) >= 5
    if name == "des_y1":
        w = np.ones(n)
    r, m = rng.uniform(0.2, 1.2, n), rng.uniform(-0.2, 0.1, n)
    mean_r, mean_m, mean_r2 = (
        np.average(v[is_selected], weights=w[is_selected]) for v in (r, m, (r / 2) ** 2)
    )
    if name.startswith("des"):
        response = mean_r + (0.01 if name == "des_y3" else 0)  # the mean selection response
        e1, e2 = response * g1 + 0.01, response * g2
        shapes = (
            {"e1": e1, "e2": e2, "flags_select": ~is_selected}
            if name == "des_y1"
            else {"e_1": e1, "e_2": e2, "weight": w}
        )
        return {"ra": ra, "dec": dec, "R11": r + 0.1, "R22": r - 0.1} | shapes
    if name == "hsc_y3":
        e1, e2 = (2 * (1 - mean_r2) * ((1 + mean_m) * g + m / 9) for g in (g1, -g2))
        shapes = {"e1": e1, "e2": e2, "derived_weight": w, "derived_rms_e": r / 2}
        shapes |= {
            f"derived_shear_bias_{k}": v for k, v in {"m": m, "c1": m / 9, "c2": m / 9}.items()
        }
        columns = {f"i_hsmshaperegauss_{k}": v for k, v in shapes.items()}
        return (
            columns
            | {"i_ra": ra, "i_dec": dec, "hsc_y3_zbin": 2 * (np.arange(n) >= 2)}
            | {"b_mode_mask": is_selected | (np.arange(n) < 2)}
        )
    names, extra = {
        "kids_1000": (
            "ALPHA_J2000 DELTA_J2000 e1 e2 weight",
            {"Z_B": np.where(is_selected, 0.5, 1.5)},
        ),
        "kids_legacy": ("RAJ2000 DECJ2000 e1 e2 weight", {"TOMOBIN": 1 * is_selected}),
        "unions": (
            "RA Dec e1_leak_corrected e2_leak_corrected w_iv",
            {"w_iv": w * is_selected, "e1": g1 + 0.1, "e2": g2},
        ),
        "euclid": (
            "SHE_RA SHE_DEC SHE_E1_CORRECTED SHE_E2_CORRECTED SHE_WEIGHT",
            {"SHE_WEIGHT": w * is_selected},
        ),
    }[name]
    return dict(zip(names.split(), (ra, dec, g1, g2, w), strict=True)) | extra


@pytest.mark.parametrize(
    "name", ["des_y1", "des_y3", "kids_1000", "kids_legacy", "hsc_y3", "unions", "euclid"]
)
def test_survey_presets_recover_the_shear(table, rng, tmp_path, name):
    if name == "des_y1":
        table["weight"] = 1.0
    for component in ("e1", "e2"):
        table[component] -= np.average(table[component], weights=table["weight"])
    columns = build_survey_columns(name, table, rng)
    source = Table(columns)
    if name == "des_y3":
        with h5py.File(source := tmp_path / "y3.h5", "w") as file:
            for group in ("unsheared", "sheared_1m"):
                for column, values in columns.items():
                    file[f"catalog/metacal/{group}/{column}"] = values
            file["index/select"] = np.arange(5, 5 + len(table))
    assert_maps_close(bin_catalogue(tmp_path, source, survey=name), bin_catalogue(tmp_path, table))


@pytest.mark.parametrize(
    ("s1", "s2", "remedy"),
    [
        (1, -1, "give --flip-e2 (the same as --frame east),"),
        (-1, 1, "give --flip-e1,"),
        (-1, -1, "give --flip-e1 --flip-e2"),
    ],
)
def test_wrong_signs_raise_and_name_the_option(lensed, tmp_path, s1, s2, remedy):
    table, expected = lensed
    wrong = replace_columns(table, e1=s1 * table["e1"], e2=s2 * table["e2"])
    wrong.write(path := tmp_path / "wrong.fits")
    message = run_command("map", path, "-o", tmp_path / "out.fits")
    assert remedy in message
    assert "come out negative" not in message
    assert list(tmp_path.iterdir()) == [path]
    assert_maps_close(bin_catalogue(tmp_path, path, flip_e1=s1 < 0, flip_e2=s2 < 0), expected)
    frame = "east" if s2 < 0 else "west"
    assert_maps_close(bin_catalogue(tmp_path, path, flip_e1=s1 < 0, frame=frame), expected)
    assert (
        truths.compute_rms(bin_catalogue(tmp_path, path, frame="west").gamma - expected.gamma)
        > 0.01
    )


def test_noise_weak_data_and_pure_b_modes_pass_the_sign_check(rng):
    spectrum = Spectrum([10, 1e5], [1e-7, 1e-12])
    for trial in range(300):
        shape = rng.integers(8, 70, 2)
        counts = rng.poisson(rng.uniform(0.3, 30), shape)
        sigma, strength = 0.3 / np.sqrt(counts.clip(1)), [0, 0.3, 1, 5, 5j][trial % 5]
        signal = strength * truths.compute_shear(truths.draw_gaussian_field(rng, shape, spectrum))
        stated = sigma / (1 + 3 * (trial % 2))  # as if rows were repeated
        shear = ShearMap(signal + truths.draw_noise(rng, sigma), stated, counts > 0, 1.0)
        assert require_consistent_signs(shear) is None


def test_noise_has_unit_snr_at_any_depth(rng, tmp_path):
    x = np.r_[rng.uniform(0, 150, 150 * 200), rng.uniform(150, 300, 20 * 150 * 200)]
    e = truths.draw_noise(rng, np.full(len(x), 0.3))
    images = make_map_images(
        tmp_path, Table({"x": x, "y": rng.uniform(0, 200, len(x)), "e1": e.real, "e2": e.imag})
    )
    for name in ("SNR", "SNR_B"):
        for half in np.s_[:, :150], np.s_[:, 150:]:
            assert images[name][half].std() == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("method", ["ks", "iks", "wiener", "mcalens"])
def test_a_sparse_field_with_a_hole_is_finite_masked_and_repeatable(rng, tmp_path, method):
    x, y = rng.integers(0, 64, (2, 130)).astype(float)
    x, y = (np.r_[v[np.hypot(x - 30, y - 30) > 18], 0, 63] for v in (x, y))
    table = Table(
        {"x": x, "y": y, "e1": rng.normal(0, 0.3, len(x)), "e2": rng.normal(0, 0.3, len(x))}
    )
    options = "--method", method, "--pixel", 1
    images = make_map_images(tmp_path, table, *options)
    assert all(np.isfinite(image).all() for name, image in images.items() if name != "WCS")
    np.testing.assert_array_equal(images["MASK"], np.histogram2d(y, x, 64, [[0, 64]] * 2)[0] > 0)
    if method == "wiener":
        np.testing.assert_array_equal(
            make_map_images(tmp_path, table, *options)["STD"], images["STD"]
        )


@pytest.mark.parametrize("existing", ["out.fits", "out.png"])
def test_outputs_need_the_overwrite_option_and_inputs_are_protected(table, tmp_path, existing):
    table.write(source := tmp_path / "in.fits")
    (tmp_path / existing).write_text("mine")
    assert "--overwrite" in run_command("map", source, "-o", tmp_path / "out.fits")
    assert "is an input" in run_command("map", source, "-o", source, "--overwrite")
    assert (tmp_path / existing).read_text() == "mine"


def test_hours_apply_to_ra_alone(table, tmp_path):
    hours = replace_columns(table, ra=table["ra"] / 15)
    assert_maps_close(
        bin_catalogue(tmp_path, hours, position_unit="hours"), bin_catalogue(tmp_path, table)
    )


def test_placeholders_nulls_and_isolated_rows_are_omitted_and_counted(table, tmp_path):
    table["weight"] = MaskedColumn(np.ones(len(table), int))
    table["m"] = 0.0
    invalid = replace_columns(table[:3], m=[-99, 0, 0], ra=[150, 150, 0], dec=[2, 2, 0])
    invalid["weight"].mask = [False, True, False]
    vstack([invalid, table]).write(tmp_path / "junk.fits")
    fields = Fields(Catalogue(tmp_path / "junk.fits", m="m"))
    (field,) = fields
    np.testing.assert_allclose(field.shear.gamma, bin_catalogue(tmp_path, table).gamma, atol=1e-6)
    assert "2 dropped" in fields.notes[1]
    assert fields.notes[2].startswith("1 galaxies far from the others")


def test_write_does_not_overwrite_by_default(table, rng, tmp_path):
    finished = map_shear(bin_catalogue(tmp_path, table), rng=rng)
    with pytest.raises(InputError, match="overwrite=True"):
        finished.write(tmp_path / "catalogue.fits")


def read_shapes(path, **options):
    return np.concatenate([block.shape for block in GalaxyReader(Catalogue(path, **options))])


def get_shapes(table):
    return np.array(table["e1"] + 1j * table["e2"])


def test_euclids_columns_follow_the_method_of_e1(table, tmp_path):
    names = "RA", "DEC", "E1_CORRECTED", "E2_CORRECTED", "WEIGHT_CORRECTED"
    euclid = Table(table, names=[f"SHE_LENSMC_{name}" for name in names])
    euclid["SHE_LENSMC_WEIGHT"] = 1
    assert_maps_close(
        bin_catalogue(tmp_path, euclid, survey="euclid"), expected := bin_catalogue(tmp_path, table)
    )
    for name in names:
        euclid[f"she_metacal_{name.lower()}"] = 0.5
    with pytest.raises(InputError, match="e1 could be"):
        bin_catalogue(tmp_path, euclid)
    assert_maps_close(
        bin_catalogue(tmp_path, euclid, columns={"e1": "SHE_LENSMC_E1_CORRECTED"}), expected
    )


def test_a_survey_in_several_files_is_one_catalogue(table, tmp_path):
    table[:5000].write(first := tmp_path / "part1.fits")
    remainder = replace_columns(table[5000:], ra=np.radians(table["ra"][5000:]))[
        "dec", "ra", "e2", "e1", "weight"
    ]
    remainder["ra"].unit = "rad"
    remainder.write(second := tmp_path / "part2.fits")
    assert_maps_close(
        bin_catalogue(tmp_path, tmp_path / "part*.fits"), bin_catalogue(tmp_path, table)
    )
    np.testing.assert_allclose(
        make_map_images(tmp_path, first, second)["KAPPA_E"],
        make_map_images(tmp_path, table)["KAPPA_E"],
        atol=1e-6,
    )
    assert "is an input" in run_command("map", first, second, "-o", second, "--overwrite")
    assert "twice" in run_command("map", first, first, "-o", tmp_path / "out.fits")
    remainder["dec", "ra", "e1", "e2"].write(second, overwrite=True)
    assert "same columns" in run_command("map", first, second, "-o", tmp_path / "out.fits")


def test_source_bins_come_from_an_index_a_group_or_a_second_file(table, rng, tmp_path, monkeypatch):
    monkeypatch.setattr(table_module, "BLOCK_ROWS", 3000)
    table["object_id"], zbin = np.arange(len(table)), rng.integers(-1, 2, len(table))
    with h5py.File(path := tmp_path / "y3.h5", "w") as file:
        for name in table.colnames:
            file[f"metacal/{name}"] = table[name]
        file["sompz/bhat"] = zbin
        for b in range(2):
            file[f"index/bin{b}"] = np.flatnonzero(zbin == b)
    second = Table({"object_id": table["object_id"], "zbin": zbin})
    second.write(tmp_path / "bins.csv")
    join_options = {"join": tmp_path / "bins.csv", "columns": {"z": "zbin"}, "z_edges": (-1, 0, 1)}
    for options in (
        {"rows": ("index/bin0", f"{path}:index/bin1")},
        {"columns": {"z": "sompz/bhat"}, "z_edges": (-1, 0, 1)},
        join_options,
    ):
        bins = Catalogue(path, **options).source_bins()
        for b, source in enumerate(bins):
            actual = np.concatenate([block.shape for block in GalaxyReader(source)])
            np.testing.assert_allclose(actual, get_shapes(table[zbin == b]))
        assert sum(len(b.lon) for b in GalaxyReader(Catalogue.together(bins))) == (zbin >= 0).sum()
    for wrong in (second[::-1], second[:-1], vstack([second, second[:1]])):
        wrong.write(tmp_path / "bins.csv", overwrite=True)
        with pytest.raises(InputError, match="in the catalogue's order"):
            Fields(Catalogue(path, **join_options))


@pytest.mark.parametrize("noise", [0, 0.15])
def test_distortions_are_refused_until_named_and_then_give_the_shear(rng, tmp_path, noise):
    intrinsic = truths.draw_noise(rng, np.full(20_000, 0.24))
    intrinsic, g = np.r_[intrinsic, -intrinsic], 0.05  # opposite pairs cancel the shape noise
    ellipticity = (intrinsic + g) / (1 + g * intrinsic)
    error = truths.draw_noise(rng, np.full(20_000, noise))
    chi = 2 * ellipticity / (1 + abs(ellipticity) ** 2) + np.r_[error, -error]
    x, y = rng.uniform(0, 30, (2, len(chi)))
    Table({"x": x, "y": y, "e1": chi.real, "e2": chi.imag}).write(path := tmp_path / "chi.fits")
    assert "--shapes distortion" in run_command("map", path, "-o", tmp_path / "out.fits")
    assert read_shapes(path, shapes="distortion").mean() == pytest.approx(g, rel=0.01)
    rms = truths.compute_rms(abs(2 * intrinsic / (1 + abs(intrinsic) ** 2))) / np.sqrt(2)
    assert read_shapes(path, distortion_rms=rms).mean() == pytest.approx(g, rel=0.01)
    np.testing.assert_array_equal(read_shapes(path, shapes="ellipticity"), chi)


@pytest.mark.parametrize("scatter", [0.3, 0.4, 0.5])
def test_noisy_ellipticities_above_one_are_not_classified_as_distortions(rng, tmp_path, scatter):
    for count in (150, 1000, 20_000):
        table = build_halo_catalogue(rng, count=count, noise=scatter)[0]
        table.write(path := tmp_path / f"{count}.fits")
        np.testing.assert_array_equal(read_shapes(path), get_shapes(table))


def test_real_ellipticities_are_read_with_no_option(data):
    assert len(read_shapes(data / "clusters/abell370.fits")) > 7200
    assert len(read_shapes(data / "cosmos/catalogue.fits")) > 400_000


def test_an_input_is_detected_through_colons_and_links(table, tmp_path):
    (directory := tmp_path / "12:30").mkdir()
    table.write(source := directory / "in.fits")
    (hard := directory / "hard.fits").hardlink_to(source)
    (soft := directory / "soft.fits").symlink_to(source)
    for source_name, output in (
        (source, source),
        (source, hard),
        (soft, source),
        (f"{source}:1", source),
    ):
        assert "is an input" in run_command("map", source_name, "-o", output, "--overwrite")
    assert "shorten" in run_command("map", source, "-o", directory / ("图" * 90 + ".fits"))
