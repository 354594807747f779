"""Every example in the manual runs.

The blocks of a page run in order, in a directory of small mock input files.
A block whose first line is a file's name is saved under that name. Only the tutorials' tiny
studies are run; any other is planned, which checks its settings and opens its files.
"""

import re
import runpy
import shlex
import shutil
import tomllib
from pathlib import Path

import numpy as np
import pytest
import typer
from astropy.coordinates import SkyCoord
from astropy.io import fits
from astropy.table import Table
from catalogues import build_halo_catalogue, find_sky_peaks, read_images, run_command

import massmap
from massmap.cli import app
from massmap.study.cache import Store
from massmap.study.config.study_file import list_presets, load_settings
from massmap.study.plan import Plan

ROOT = Path(__file__).parents[1]
PAGES = {page.stem: page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}
NOT_CODE = "text", "math"

# Each block that holds one of these phrases is left out, for the reason given.
NOT_RUN = {
    'pip install -q ".[test]"': "it runs these tests, and CI runs it",
    "pip install -q . ": "it installs massmap, and runs the whole default study",
    "SLURMCluster": "it needs a SLURM cluster",
}
# These settings are loaded, but not planned.
NOT_PLANNED = {
    "[cosmogrid]": "its mock input needs the reference data; test_full_sky.py plans one",
    "[gower_street]": "its mock input needs the reference data; test_full_sky.py plans one",
}


def parse_blocks(text):
    """Return the language and the content of each fenced block."""
    return re.findall(r"^ *```(\w*)\n(.*?)^ *```", text, re.DOTALL | re.MULTILINE)


def get_blocks(page, language):
    return [code for kind, code in parse_blocks(read_page(page)) if kind == language]


def read_page(page):
    return PAGES[page].read_text("utf-8")


def build_plan(settings):
    return Plan.from_settings(load_settings(settings), Path("planned"))


def run_examples(text, runs_studies=False):
    """Run the code blocks of `text`, and return the names that its Python defines."""
    names = {}
    for language, code in parse_blocks(text):
        if language in NOT_CODE or any(phrase in code for phrase in NOT_RUN):
            continue
        file = re.match(r"# (\w+\.\w+)\n", code)
        if file:
            Path(file[1]).write_text(code)
        if language == "python":
            exec(code, names)
        elif language == "toml":
            check = load_settings if any(phrase in code for phrase in NOT_PLANNED) else build_plan
            check(file[1] if file else tomllib.loads(code))
        elif language == "console":
            for line in code.splitlines():
                run_line(line, runs_studies)
        else:
            pytest.fail(f"run this {language!r} block, or list it in NOT_RUN:\n{code}")
    return names


def run_line(line, runs_studies):
    program, *arguments = shlex.split(line, comments=True)
    assert Path(program).name == "massmap", f"run this line, or list it in NOT_RUN: {line}"
    if arguments[0] == "study" and not runs_studies:
        study = typer.main.get_command(app).commands["study"]
        build_plan(study.make_context("study", arguments[1:]).params["settings"])
    else:
        assert run_command(*arguments) is None, line


def write_catalogue(rng):
    build_halo_catalogue(rng, count=8000, noise=0.25, radius_arcmin=17)[0].write("catalogue.fits")


def write_measurement(rng):
    """Write a catalogue with its n(z), and a finished study for `massmap report`."""
    build_halo_catalogue(rng, noise=0.25, radius_arcmin=35)[0].write("catalogue.fits")
    z = np.linspace(0.05, 2, 40)
    Table({"Z_MID": z, "BIN1": z**2 * np.exp(-3 * z)}).write("nz.fits")
    shutil.copytree(ROOT / "tests/released/format_2", "measurement")


def write_gridded_shear(rng):
    fits.writeto("g1.fits", rng.normal(0, 0.02, (48, 48)))
    fits.writeto("g2.fits", rng.normal(0, 0.02, (48, 48)))
    fits.writeto("variance.fits", np.full((48, 48), 2 * 0.02**2))


def write_healpix_shear(rng):
    """Write a wide catalogue, and HEALPix maps both in one table and in a file each."""
    ra, dec = rng.uniform([145, -5], [155, 5], (30_000, 2)).T
    e1, e2 = rng.normal(0, 0.25, (2, len(ra)))
    Table({"ra": ra, "dec": dec, "e1": e1, "e2": e2}).write("catalogue.fits")
    q, u = rng.normal(0, 0.01, (2, 12 * 16**2))
    header = {"PIXTYPE": "HEALPIX", "ORDERING": "RING", "NSIDE": 16}
    Table({"Q": q, "U": u}, meta=header).write("shear.fits")
    maps = {"g1": q, "g2": u, "counts": np.full_like(q, 600), "mask": np.ones_like(q)}
    for name, values in maps.items():
        Table({"T": values}, meta=header).write(f"{name}.fits")


def draw_nodes(rng):
    return np.r_[[[0.3, 0.8]], rng.uniform([0.2, 0.7], [0.4, 0.9], (9, 2))]


def write_fair_universe(rng):
    mask = rng.random((32, 32)) < 0.9
    labels = rng.random((10, 24, 5))
    labels[..., :2] = draw_nodes(rng)[:, None]
    np.save("mask.npy", mask)
    np.save("label.npy", labels)
    np.save("kappa.npy", rng.normal(0, 0.01, (10, 24, mask.sum())))


def write_healpix_suite(rng):
    nodes = Table(draw_nodes(rng), names=["Omega_m", "sigma_8"])
    nodes["file"] = [f"sky{index}.npy" for index in range(len(nodes))]
    nodes.write("nodes.csv")
    for file in nodes["file"]:
        np.save(file, rng.normal(0, 0.01, 12 * 128**2).astype(np.float32))


INPUT_WRITERS = {
    "README": write_catalogue,
    "maps": write_catalogue,
    "peaks": write_catalogue,
    "measurements": write_measurement,
    "catalogues": write_gridded_shear,
    "sphere": write_healpix_shear,
    "own-data": write_fair_universe,
    "full-sky-suites": write_healpix_suite,
}


def check_posterior(names):
    samples = names["samples"]
    assert abs(samples.mean("S_8") - 0.8) < 3 * samples.std("S_8") < 0.3
    assert samples.getLower("S_8") > 0.5
    assert names["levels"].shape == (5,)


def check_profile(names):
    assert (names["profile"]["gt"] / names["profile"]["gt_err"]).max() > 3
    assert Table.read("kappa_profile.csv").colnames == names["profile"].colnames
    assert ",".join(Table.read("kappa_peaks.csv").colnames) in read_page("peaks")


CHECKS = {"python": check_posterior, "peaks": check_profile}
RESULTS = {"methods": "counts", "maps": "finished", "own-data": "results", "sphere": "finished"}


@pytest.mark.parametrize("page", [page for page in PAGES if page != "tutorials"])
@pytest.mark.usefixtures("omit_figures")
def test_the_page_runs_from_top_to_bottom(page, rng):
    if page in INPUT_WRITERS:
        INPUT_WRITERS[page](rng)
    names = run_examples(read_page(page))
    if page in RESULTS:
        assert RESULTS[page] in names
    if page in CHECKS:
        CHECKS[page](names)


def test_each_exception_is_for_one_block():
    all_blocks = [code for page in PAGES for _, code in parse_blocks(read_page(page))]
    for phrase in NOT_RUN | NOT_PLANNED:
        assert sum(phrase in code for code in all_blocks) == 1, phrase


def run_tutorial(index):
    introduction, *tutorials = read_page("tutorials").split("\n## ")
    assert not parse_blocks(introduction) and len(tutorials) == 3, "each tutorial needs a test"
    run_examples(tutorials[index - 1], runs_studies=True)


def test_the_analysts_tutorial_finds_its_cluster():
    run_tutorial(1)
    peak = find_sky_peaks(read_images("kappa.fits"), "SNR")[0]
    assert peak.separation(SkyCoord(150.1, 2.05, unit="deg")).arcmin < 1.5
    assert Path("posterior.png").exists()


@pytest.mark.usefixtures("omit_figures")
def test_the_cosmologists_tutorial_constrains_its_parameter():
    run_tutorial(2)
    results = massmap.load_results("suite-study")
    widths = [c["posteriors"]["held_out"]["std"]["amplitude"] for c in results["constraints"]]
    assert max(widths) < 0.7 * results["prior"]["std"]["amplitude"]


def test_the_researchers_tutorial_ranks_and_resumes_their_functions():
    run_tutorial(3)
    *_, user_constraint = massmap.load_results("my-study")["constraints"]
    assert (user_constraint["method"], user_constraint["statistic"]) == ("smoothed", "percentiles")
    assert "<td>smoothed</td><td>percentiles</td>" in Path("my-study/report.html").read_text(
        "utf-8"
    )
    assert sum(len(Path(f"mine.{end}").read_text().splitlines()) for end in ("py", "toml")) < 20

    def find_uncached_methods():
        plan = Plan.from_settings(load_settings("mine.toml"), directory := Path("my-study"))
        jobs = Store(directory, plan.model, plan.all_products).find_missing(plan.generate_jobs())
        return {product.reconstruction.name for job in jobs for product in job.draws[0]}

    assert find_uncached_methods() == set()
    Path("mine.py").write_text(Path("mine.py").read_text().replace("1.5", "2.5"))
    assert find_uncached_methods() == {"smoothed"}


def test_the_settings_shown_are_the_defaults_but_for_the_examples():
    (text,) = get_blocks("settings", "toml")
    assert len(build_plan(tomllib.loads(text)).pipelines) == 9
    defaults = tomllib.loads("\n".join(line for line in text.splitlines() if "example" not in line))
    documented, default = build_plan(defaults | {"options": {}}), build_plan({})
    assert documented.settings.to_record() == default.settings.to_record()


def test_listed_pipelines_have_a_product_for_each_map():
    plan = build_plan(tomllib.loads(get_blocks("studies", "toml")[-2]))
    assert [len(p.products) for p in plan.pipelines] == [1, 4]


def test_every_preset_is_described():
    assert all(f"| `{name}` |" in read_page("studies") for name in list_presets())


def test_the_api_reference_is_that_of_the_docstrings():
    """If not, run `python docs/api.py`."""
    assert runpy.run_path(ROOT / "docs/api.py")["page"]() == read_page("api")


def test_ci_runs_the_readmes_test_command():
    assert get_blocks("README", "console")[1] in (ROOT / ".ci/run").read_text()


def list_anchors(path):
    """Return the link anchor of each heading."""
    headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_link_targets_exist(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", read_page(page)):
        target = PAGES[page].parent / file if file else PAGES[page]
        assert target.exists(), file
        assert not anchor or anchor in list_anchors(target), f"{file}#{anchor}"
