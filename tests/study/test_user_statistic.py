"""Users' statistics of several source bins or of the shear, and their declared scales."""

import json
import re
import runpy
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import massmap
from massmap import InputError, declare_statistic
from massmap.study.config.study_file import load_settings
from massmap.study.pipelines.measuring import Job, run_job
from massmap.study.plan import Plan

SURVEY = {"tiles": 1, "side_pixels": 32, "pixel_arcmin": 3}


@pytest.fixture(scope="module")
def example_file(tmp_path_factory):
    """The manual's example, as a file."""
    page = (Path(__file__).parents[2] / "docs/studies.md").read_text("utf-8")
    path = tmp_path_factory.mktemp("example") / "tomography.py"
    path.write_text(re.search(r"# tomography.py\n(.*?)```", page, re.DOTALL)[1])
    return path


def build_plan(**settings):
    defaults = {"survey": SURVEY, "source_bins": "each"}
    return Plan.from_settings(load_settings(defaults | settings), Path())


def measure_first_map(plan):
    """Return the shears of one simulation, and the value of each product on it."""
    realisation = plan.near_fiducial[0]
    values = run_job(plan.model, Job(realisation, {0: plan.products}))
    (tile,) = plan.model.simulate(realisation, [0])
    return tile.shears, [values[realisation, 0, product] for product in plan.products]


def test_a_shear_statistic_equals_a_loop_over_pixel_pairs(example_file):
    plan = build_plan(statistics=[f"{example_file}:xi_plus"], shear_smoothing_arcmin=5)
    shears, (actual,) = measure_first_map(plan)
    expected = np.zeros((4, 4, 4))
    for i, j, k in np.ndindex(expected.shape):
        a, b, lag = shears[i], shears[j], 2**k
        pairs = [
            (a.gamma[y, x + lag], b.gamma[y, x])
            for y, x in np.argwhere(a.mask[:, lag:] & b.mask[:, :-lag])
        ]
        expected[i, j, k] = np.mean([p.real * q.real + p.imag * q.imag for p, q in pairs])
    np.testing.assert_allclose(actual, expected.ravel(), atol=1e-9)


def test_a_statistic_of_maps_gets_each_source_bins_reconstruction_noise_and_mask():
    @declare_statistic(takes="maps")
    def center_row(kappa, sigma, mask):
        row = np.array([kappa, sigma, mask])[:, :, 16]
        kappa[:] = sigma[:] = mask[:] = 0
        return row

    shears, (actual,) = measure_first_map(build_plan(methods=["ks"], statistics=[center_row]))
    expected = [[massmap.kaiser_squires(s).e[16], s.sigma[16], s.mask[16]] for s in shears]
    np.testing.assert_array_equal(actual.reshape(3, 4, 32), np.swapaxes(expected, 0, 1))


def test_the_shear_is_measured_once_and_never_reconstructed(example_file):
    def failing_method(shear):
        raise RuntimeError

    xi_plus = f"{example_file}:xi_plus"
    alone = build_plan(methods=[failing_method, "ks"], statistics=[xi_plus])
    assert [p.reconstruction.name for p in alone.pipelines] == ["none"]
    measure_first_map(alone)
    combined = build_plan(methods=["ks", "wiener"], statistics=[[xi_plus, "power_spectrum"]])
    assert [p.reconstruction.name for p in combined.pipelines] == ["ks", "wiener"]
    assert len(combined.products) == 3
    assert alone.products == build_plan(pipelines=[{"statistic": xi_plus}]).products
    assert alone.products[0] == combined.products[0]
    with pytest.raises(InputError, match="give its pipeline a method"):
        build_plan(pipelines=[{"statistic": "gaussian_peaks"}])


def test_declared_scales_follow_the_options_and_are_cut():
    class Network:
        def __call__(self, kappa, sigma, mask, width=2, count=3):
            return np.ones((2, count))

    def compute_scales(pixel_arcmin, width, count):
        return pixel_arcmin * width ** np.arange(count)

    declared = declare_statistic(takes="maps", scales_arcmin=compute_scales)(Network())
    for statistic in declared, partial(declared):
        plan = build_plan(
            statistics=[statistic],
            options={"Network": {"count": 4}},
            inference={"smallest_scale_arcmin": 12},
        )
        assert plan.select_bins(plan.pipelines[0]).tolist() == [False, False, True, True] * 2


def test_the_input_kind_enters_the_cache_key_and_the_scales_do_not():
    def get_key(**declaration):
        statistic = declare_statistic(**declaration)(lambda kappa, sigma, mask: kappa.shape[0])
        plan = build_plan(methods=["ks"], statistics=[statistic], source_bins="merged")
        return json.dumps(plan.products[0].describe())

    assert get_key(scales_arcmin=4) == get_key(scales_arcmin=8) != get_key(takes="maps")


@pytest.mark.parametrize(
    ("declaration", "message"),
    [
        ({"takes": "galaxies"}, "takes must be one of map, maps, shear"),
        ({"scales_arcmin": [1, 2]}, r"result's shape \(3,\), got shape \(2,\)"),
        ({"scales_arcmin": [1, np.nan, 2]}, "must be positive and finite"),
        ({"scales_arcmin": "wide"}, "scales_arcmin of <lambda>"),
        ({"scales_arcmin": lambda unknown: 1}, "missing 1 required"),
    ],
)
def test_an_invalid_declaration_is_refused(declaration, message):
    with pytest.raises(InputError, match=message):
        build_plan(statistics=[declare_statistic(**declaration)(lambda k, s, m: [1, 2, 3])])


def test_a_study_of_the_shear_alone_constrains_an_amplitude_at_each_cut(
    example_file, rng, tmp_path, client
):
    for amplitude in range(1, 7):
        fields = rng.normal(0, 0.03 * amplitude, (60 if amplitude == 3 else 20, 8, 8))
        np.save(tmp_path / f"{amplitude}.npy", np.kron(fields, np.ones((4, 4))))
    (tmp_path / "nodes.csv").write_text("a,file\n" + "".join(f"{a},{a}.npy\n" for a in range(1, 7)))
    settings = {
        "statistics": [runpy.run_path(str(example_file))["xi_plus"]],
        "maps": {"table": tmp_path / "nodes.csv", "parameters": ["a"], "fiducial": [3]},
        "survey": {"pixel_arcmin": 1},
        "inference": {"bootstrap": 10, "smallest_scale_arcmin": 2},
    }
    results = massmap.run_study(settings, tmp_path / "study", client=client)
    (constraint,) = results.constraints
    assert (constraint.method, constraint.method_label) == ("none", "Shear")
    assert constraint.posteriors["held_out"].std["a"] < 0.5 * results.prior.std["a"]
    assert [(cut.label, cut.bins) for cut in constraint.by_scale] == [
        ("2'", 4),
        ("4'", 3),
        ("8'", 2),
    ]
