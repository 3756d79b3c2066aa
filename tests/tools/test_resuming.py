"""A sweep's file: what a second run notices, and what it keeps."""

import csv
import dataclasses
import json
import re
import shutil
from pathlib import Path

import pandas
import pytest

import kernels_ref
import perfsim
from perfsim._tools.explore import grid

MODEL = {"model_type": "llama", "hidden_size": 256, "num_attention_heads": 2, "num_hidden_layers": 2}
FILES = {
    "config.json": json.dumps(MODEL),
    "base.toml": 'base = "h100"\ncores = 64',
    "chip.toml": 'base = "base.toml"\nclock = "1.64 GHz"',
    "profile.toml": "[chips.h100.generations.flash.constants]\nitem = 64",
    "sizes.py": "from parts.deep import TILE  # 64",
    "parts/deep.py": "TILE = 64",
    "parts/late.py": "UNUSED = 64",
    "stages.txt": "64",
    "k.py": """import dataclasses, pathlib, sizes, kernels_ref  # 64
flash, STAGES = kernels_ref.load_kernel("flash"), int(pathlib.Path("stages.txt").read_text()) // 32
def plan(problem, config, chip):
    if not STAGES:
        from parts import late
    return flash.plan(problem, config.model_copy(update={"tile_kv": sizes.TILE, "stages": STAGES}), chip)
K = dataclasses.replace(flash, name="k", plan=plan)
""",
}
LINE = "sweep k.py:K --hw chip.toml --model config.json --profile profile.toml --seq-kv 256 --out s.csv --vary batch=1"


def read(path="s.csv"):
    with Path(path).open(newline="") as file:
        return list(csv.reader(file))


def write(rows, **options):
    with Path("s.csv").open("w", newline="") as file:
        csv.writer(file, **options).writerows(rows)


def edit(name):
    Path(name).write_text(FILES[name].replace("64", "32").replace("256", "128"))


@pytest.fixture
def files(cli):
    Path("parts").mkdir()
    for name, text in FILES.items():
        Path(name).write_text(text)


@pytest.mark.parametrize("name", FILES)
def test_any_changed_input_is_noticed(name, files, cli, monkeypatch):
    cli(LINE)
    cli(LINE + ",2")
    before = Path("s.csv").read_text()
    edit(name)
    if name == "stages.txt":  # only a new process runs a kernel's file again for that
        monkeypatch.setattr(kernels_ref._calls.kernel_files, "_files", {})
    assert "2 rows that this sweep would not give" in cli(LINE + ",2,3", status=2).stderr
    assert Path("s.csv").read_text() == before


def test_an_edited_module_is_run_again_and_two_kernels_may_each_have_one_of_a_name(files):
    shutil.copytree(".", "../other", dirs_exist_ok=True)
    assert perfsim.simulate("k.py:K", None, {"seq_kv": 256}).config["tile_kv"] == 64
    edit("parts/deep.py")
    assert perfsim.simulate("k.py:K", None, {"seq_kv": 256}).config["tile_kv"] == 32
    assert perfsim.simulate("../other/k.py:K", None, {"seq_kv": 256}).config["tile_kv"] == 64


def test_a_kernel_with_no_file_is_known_by_its_code(tmp_path):
    def kernel(tile):
        flash = kernels_ref.load_kernel("flash")

        class Mine(flash.config):
            unused: int = 1

        def plan(problem, config, chip):
            return flash.plan(problem, config.model_copy(update={"tile_kv": tile}), chip)

        return dataclasses.replace(flash, name="k", plan=plan, config=Mine)

    used = kernel(64)
    for own, batches in ((used, [1]), (used, [1, 2]), (kernel(64), [1, 2, 3])):
        perfsim.sweep(own, vary={"batch": batches}, out=tmp_path / "s.csv", jobs=1)
    with pytest.raises(perfsim.InputError, match="an input has changed"):
        perfsim.sweep(kernel(32), vary={"batch": [1, 2, 3]}, out=tmp_path / "s.csv")


def test_a_model_that_changes_during_a_sweep_stops_it(files):
    options = {"vary": {"batch": [1, 2]}, "model": "config.json", "out": "s.csv", "jobs": 1}
    with pytest.raises(perfsim.InputError, match=r"config\.json changed while the sweep ran"):
        perfsim.sweep("flash", **options, progress=lambda *_: edit("config.json"))
    Path("config.json").write_text(FILES["config.json"])
    assert perfsim.sweep("flash", **options).column("head_dim") == [128, 128]


@pytest.mark.parametrize("title", ["mine", "measured_us", "Error %", "Model", "notes", "=sum"])
@pytest.mark.parametrize("options", [{}, {"delimiter": ";"}])
def test_a_users_column_survives_as_it_was_written(title, options, cli):
    cli("sweep flash --vary batch=1,2,3 --baseline batch=1 --out s.csv")
    cells = [title, "007", "=E3*2", 'two\nlines, "quoted"']
    write([[*row, cell] for row, cell in zip(read(), cells, strict=True)], **options)
    Path("s.csv").write_text(Path("s.csv").read_text().rstrip())
    for _ in range(2):
        cli("sweep flash --vary batch=4,1,2,3 --out s.csv")
    header, *rows = read()
    assert [header[-1].lstrip("'"), *(row[-1] for row in rows)] == [title, "", *cells[1:]]
    assert "speedup" not in header and perfsim.Sweep.load("s.csv").column("batch") == [4, 1, 2, 3]


@pytest.mark.parametrize("spelt", [str.upper, lambda title: title.replace("_", " ").title()])
def test_a_respelt_header_gives_the_same_rows(spelt, cli):
    rows = perfsim.sweep("flashmla", "mi300x", out="s.csv")
    header, *cells = read()
    write([map(spelt, header), *cells])
    assert perfsim.Sweep.load("s.csv") == rows


def test_rows_that_have_lost_their_notes_are_run_again(cli):
    rows = perfsim.sweep("flashmla", "mi300x", out="s.csv")
    pandas.read_csv("s.csv").drop(columns="what_if").to_csv("s.csv", index=False)
    assert perfsim.sweep("flashmla", "mi300x", out="s.csv") == rows and rows[0]["what_if"]


def test_a_users_keys_survive_in_json_lines(cli):
    cli("sweep flash --vary batch=1 --out s.jsonl")
    Path("s.jsonl").write_text(json.dumps(json.loads(Path("s.jsonl").read_text()) | {"mine": [1, "a"]}))
    cli("sweep flash --vary batch=1,2 --out s.jsonl")
    assert perfsim.Sweep.load("s.jsonl").column("mine") == [[1, "a"], None]


@pytest.mark.parametrize("numeric_only", [True, False])
def test_a_title_and_a_totals_row_are_kept_and_are_no_points(numeric_only, cli):
    cli("sweep flash --vary batch=1,2,3 --out s.csv")
    table = pandas.read_csv("s.csv")
    total = table.sum(numeric_only=numeric_only).to_frame().T
    Path("s.csv").write_text("March runs\n" + pandas.concat([table, total]).to_csv(index=False))
    last = read()[-1]
    assert "left out (1, from row 6)" in cli("plot sweep s.csv --out s.png").stderr
    assert "not updated" in cli("sweep flash --vary batch=1,2,3,4 --out s.csv").stdout
    assert (read()[0], read()[-1]) == (["March runs"], last)
    assert perfsim.Sweep.load("s.csv").column("batch") == [1, 2, 3, 4]


def test_a_later_versions_file_still_says_so(cli):
    Path("s.csv").write_text("kernel,time_us,error,point,schema\nflash,1,,new-style,2\n")
    assert "Upgrade perfsim" in cli("plot sweep s.csv --out s.png", status=2).stderr


def test_both_remedies_for_a_released_sweep_work_and_lose_nothing(cli):
    released = (Path(__file__).parents[1] / "released/files/sweep.csv").read_text()
    Path("s.csv").write_text(released)
    line = "sweep flash --heads-q 8 --vary seq_kv=512,1k --vary heads_kv=1,8"
    message = cli(f"{line} --out s.csv", status=2).stderr
    assert "another version of perfsim" in message
    cli(f"{line} {re.search(r'--out [^ ]+', message)[0]}")
    assert Path("s.csv").read_text() == released and len(perfsim.Sweep.load("s-2.csv")) == 4
    for _ in range(2):
        cli(f"{line} --out s.csv --overwrite")
    assert "keep the old one as s.csv.bak." in message and Path("s.csv.bak").read_text() == released
    assert sorted(path.name for path in Path().iterdir()) == ["s-2.csv", "s.csv", "s.csv.bak"]


def test_a_large_grid_builds_a_chip_only_when_its_point_runs(monkeypatch):
    built, load = [], grid.load_chip
    monkeypatch.setattr(grid, "load_chip", lambda *given: built.append(given) or load(*given))

    def stop(done, total):
        assert (done, total) == (1, 2000)
        raise KeyboardInterrupt

    vary = {"cores": [2], "hw.cores": range(2, 102), "dram.latency": [f"{n} ns" for n in range(100, 120)]}
    with pytest.raises(KeyboardInterrupt):
        perfsim.sweep("flash", vary=vary, progress=stop, jobs=1)
    assert len(built) < 5


def test_a_users_column_may_be_called_speedup(cli):
    line = "sweep flash --jobs 1 --out own.csv --vary batch=1,2"
    cli(line)
    header, *rows = Path("own.csv").read_text().splitlines()
    Path("own.csv").write_text("\n".join([header + ",speedup", *(row + ",7x" for row in rows), ""]))
    cli(line + ",3")
    assert Path("own.csv").read_text().count(",7x") == 2
    assert "Rename it" in cli(line + ",3 --baseline batch=1", status=2).stderr
    Path("own.csv").write_text(Path("own.csv").read_text().replace("speedup", "gain"))
    cli(line + ",3 --baseline batch=1")
    assert Path("own.csv").read_text().count(",7x") == 2
