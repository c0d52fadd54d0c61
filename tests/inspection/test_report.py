import base64
import html
import io
import json
import os
import re
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import offlinekit
from offlinekit.inspection.report import charts
from tests.support.data import GOLDEN, counting, flags, rollouts

HOSTILE = '"><img src=x onerror=alert(1)><b>\u202e'


@pytest.fixture
def page(tmp_path):
    def write(data, **options):
        offlinekit.report(data, tmp_path / "report.html", **options)
        return (tmp_path / "report.html").read_text("utf-8")

    return write


def rows_of(text):
    """Return the cells of each table row, as text."""
    rows = (re.findall(r"<td.*?>(.*?)</td>", row) for row in re.findall(r"<tr>(.*?)</tr>", text))
    return [[html.unescape(re.sub("<.*?>", "", cell)) for cell in row] for row in rows]


def pictures(text):
    found = re.findall(r'src="data:image/png;base64,(.*?)"', text)
    return [np.asarray(Image.open(io.BytesIO(base64.b64decode(data)))) for data in found]


def test_returns_and_lengths_by_role_source_and_mask(page, flat):
    # The reward is the row's number: returns of 1 and 9, then of 6.
    mixture = offlinekit.mix(expert=flat(counting(5, [1, 4])), offline=flat(counting(4, [3])))
    rows = rows_of(page(offlinekit.absorb(offlinekit.mask(mixture, name="best", top="1"))))
    expert = ["2", "5", "5 ± 4", "1 to 9", "", "2.5 ± 0.5", "2 to 3", ""]
    assert ["role", "expert", *expert] in rows
    assert ["source", "in0.hdf5", *expert] in rows
    assert ["role", "offline", "1", "4", "6 ± 0", "6 to 6", "", "4 ± 0", "4 to 4", ""] in rows
    assert ["mask", "best", "1", "3", "9 ± 0", "9 to 9", "", "3 ± 0", "3 to 3", ""] in rows


def test_a_histogram_shows_each_series_as_shares_of_itself():
    chart = charts.histogram("x", [np.array([0, 0, 2, np.nan, 2]), np.array([1])])
    assert re.findall(r' d="(.*?)"', chart) == [
        "M0 100V51h1V100h1V51h1V100",
        "M0 100V100h1V2h1V100h1V100",
    ]


def test_a_scatter_plot_has_its_origin_at_the_bottom_left():
    chart = charts.scatter("x", [np.array([[0, 10], [1, 10], [4, 30]])])
    assert re.findall(r"M(\d+) (\d+)", chart) == [("0", "500"), ("125", "500"), ("500", "0")]


def test_several_inputs_give_the_same_bytes_on_any_number_of_cores(run, tmp_path):
    inputs = GOLDEN / "expert.hdf5", GOLDEN / "offline.hdf5"
    for jobs in (1, 2):
        run("report", *inputs, "-o", f"{jobs}.html", "--jobs", jobs)
    text = (tmp_path / "1.html").read_text("utf-8")
    assert text == (tmp_path / "2.html").read_text("utf-8")
    assert "<h1>expert.hdf5 + offline.hdf5</h1>" in text
    assert str(GOLDEN) not in text
    for words in ("unflagged-tail", "observations[10]", "actions[2]", "principal", "<b>convert"):
        assert words in text


def test_inputs_that_cannot_be_joined_are_shown_apart(page, flat):
    text = page([flat(rollouts([9], width=2)), flat(rollouts([9], width=3))])
    assert re.findall("<h1>(.*?)</h1>", text) == ["in0.hdf5", "in1.hdf5"]


def test_an_input_is_not_overwritten(run, flat):
    path = flat(counting(4, [3]))
    before = path.read_bytes()
    assert "is an input" in run("report", path, "-o", path, status=1).stderr
    assert path.read_bytes() == before


@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (0, 3, 1, 2)], ids=["last", "first"])
def test_frames_are_the_stored_pixels_wherever_the_channels_are(page, flat, axes):
    frames = np.random.default_rng(0).integers(0, 256, (11, 8, 12, 3), np.uint8)
    path = flat({"observations": frames.transpose(axes), "terminals": flags(11, [10])})
    np.testing.assert_array_equal(pictures(page(path)), frames[::2])


def test_a_large_depth_frame_is_shrunk_and_stretched(page, flat):
    depth = np.full((1, 200, 384), 2.0, np.float32)
    depth[0, 100:] = 7.0
    (picture,) = pictures(page(flat({"observations": depth, "terminals": flags(1, [0])})))
    assert picture.shape == (100, 192, 3)
    assert (picture[:50].max(), picture[50:].min()) == (0, 255)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("value", [np.nan, np.inf, 1e300, 0.0])
def test_odd_values_still_give_a_page(page, flat, value):
    arrays = rollouts([5, 6], next_observations=False)
    arrays["observations"] = arrays["observations"].astype(np.float64)
    arrays["observations"][:, 0] = arrays["observations"][3] = value
    arrays["rewards"][:] = value if value != 1e300 else 1e30
    dataset = replace(offlinekit.open(flat(arrays)), episode_masks={"none": flags(2, [])})
    text = page(dataset)
    assert ("not-finite" in text) == (not np.isfinite(value))
    assert not re.search(r' d="[^"]*(nan|inf|-9223)', text)


def test_every_real_recording(real, page):
    for name in ("minari/D4RL/door/human-v2", "droid", "flat/d3rlpy-cartpole.h5"):
        assert "State coverage" in page(real / name)


# The report allows no scripts, so this page around it takes the measurements.
INSPECTOR = """<!DOCTYPE html><body><iframe src="report.html" width="1200" height="800"></iframe>
<script>
onload = () => {
  const page = frames[0].document, all = (query) => [...page.querySelectorAll(query)];
  document.body.textContent = JSON.stringify({
    headings: all("h2").map((each) => each.textContent),
    cells: all("td").map((each) => each.textContent),
    widths: all("img").map((each) => each.naturalWidth),
    colours: all(".legend i").map((each) => frames[0].getComputedStyle(each).color),
    empty: all("svg path").filter((each) => !each.getTotalLength()).length,
    charts: all("svg").filter((each) => each.getBoundingClientRect().width > 50).length,
    fetched: frames[0].performance.getEntriesByType("resource").map((each) => each.name),
    active: all("script, [onerror], [src]:not([src^='data:']), [href]:not([href^='data:'])").length,
    overflows: page.documentElement.scrollWidth > page.documentElement.clientWidth,
  });
};
</script>"""


def test_in_a_browser(page, flat, tmp_path):
    browser = next(filter(None, map(shutil.which, ("chromium", "chromium-browser"))), None)
    if browser is None:
        pytest.skip("chromium is not on PATH")
    camera = {f"infos/{HOSTILE}": np.zeros((50, 8, 12, 3), np.uint8)}
    expert, offline = (flat(rollouts([20, 30], seed=seed) | camera) for seed in (0, 1))
    mixture = offlinekit.mix(expert=expert, offline=offline, label=[HOSTILE, "</td>"])
    page(replace(mixture, name=f"</title>{HOSTILE}", episode_masks={HOSTILE: flags(4, [0])}))
    (tmp_path / "inspector.html").write_text(INSPECTOR)

    options = "headless disable-gpu disable-quic no-first-run disable-background-networking"
    options += " disable-component-update disable-sync allow-file-access-from-files dump-dom"
    options += " no-sandbox" if os.geteuid() == 0 else ""
    command = [browser, *(f"--{option}" for option in options.split())]
    command += [f"--user-data-dir={tmp_path / 'profile'}", (tmp_path / "inspector.html").as_uri()]
    shown = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    seen = json.loads(html.unescape(re.search("<body>(.*)</body>", shown, re.DOTALL)[1]))

    assert seen["headings"] == [
        *("Findings", "Episodes", "Returns and lengths", "Sample frames", "State coverage"),
        *("Distributions", "Fields", "History"),
    ]
    assert seen["cells"].count(HOSTILE.replace("\u202e", "\\u202e")) == 2
    assert "</td>" in seen["cells"]
    assert seen["widths"] == [12] * 12
    assert len(set(seen["colours"])) == 2
    # Two histograms, two boxes for each of 8 groups, two scatter plots, and six dimensions.
    assert (seen["charts"], seen["empty"]) == (2 + 16 + 2 + 6, 0)
    assert (seen["fetched"], seen["active"], seen["overflows"]) == ([], 0, False)
