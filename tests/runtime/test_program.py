"""What every command shares: its errors, its output, and the files that it stores."""

import dataclasses
import io
import json
import zipfile
from importlib import metadata

import numpy as np
import pytest
from etils import epath

import rsnet
from rsnet.commands.program import Program
from rsnet.errors import RsnetError
from rsnet.runtime import files


def program_that(action):
    program = Program("rsnet", "")
    program.add("act", action)
    return lambda _words: program.run(["act"])


def test_version(cli, capsys):
    with pytest.raises(SystemExit):
        cli("--version")
    assert capsys.readouterr().out == f"rsnet {metadata.version('rsnet')}\n"


def test_a_latin_1_file_name_is_printed(cli):
    def action(_args):
        print("caf\udce9.png")
        raise RsnetError("caf\udce9.png: bad")

    assert cli(main=program_that(action)) == (1, "caf\\udce9.png\n", "rsnet: error: caf\\udce9.png: bad\n")


def test_an_error_in_a_users_code_keeps_its_traceback(cli, tmp_path):
    with pytest.raises(FileNotFoundError):
        cli(main=program_that(lambda _args: (tmp_path / "weights.npy").read_bytes()))


@pytest.mark.parametrize("stamp", [{}, {"version": "1"}, {"version": True}, {"version": 0}])
def test_a_malformed_stamp_is_named(tmp_path, stamp):
    (tmp_path / "run.json").write_text(json.dumps({"format": "rsnet.run", **stamp}))
    with pytest.raises(RsnetError, match=r"run\.json: damaged"):
        files.read_json(epath.Path(tmp_path / "run.json"), "run")


@pytest.mark.parametrize(("length", "compression"), [(10**12, zipfile.ZIP_STORED), (1, zipfile.ZIP_DEFLATED)])
def test_arrays_that_could_outgrow_their_file_are_refused(tmp_path, length, compression):
    path, member = epath.Path(tmp_path / "model.rsnet"), io.BytesIO()
    files.write_arrays(path, "bundle", {}, {"w": np.asfortranarray(np.arange(6).reshape(2, 3))})
    assert files.read_arrays(path, "bundle")[1]["w"].tolist() == [[0, 1, 2], [3, 4, 5]]
    np.lib.format.write_array_header_1_0(member, {"descr": "u1", "fortran_order": False, "shape": (length,)})
    with zipfile.ZipFile(path, "a", compression) as archive:
        archive.writestr("large.npy", member.getvalue() + b"x")
    with pytest.raises(RsnetError, match="damaged"):
        files.read_arrays(path, "bundle")


def test_listing_survives_brackets_and_links_that_loop(tmp_path):
    folder = tmp_path / "run[lr=1]"
    (folder / "a").mkdir(parents=True)
    for path in (folder / "a/run.json", tmp_path / "outside.json"):
        path.touch()
    (folder / "a/up").symlink_to(folder)
    (folder / "top").symlink_to(tmp_path)
    expected = [epath.Path(folder / "a/run.json")]
    assert files.walk(epath.Path(folder)) == files.glob(epath.Path(folder), "*/run.json") == expected


def test_a_tilde_that_the_shell_left_is_the_home_folder(cli, vessels, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(vessels))
    monkeypatch.chdir(tmp_path)
    status, out, _ = cli("score", "~/masks/*.png", "~/masks", "--fov=~/masks", "--json")
    assert status == 0 and json.loads(out)["images"] == 10
    assert rsnet.score_files("~/masks/*.png", "~/masks", fov="~/masks")["images"] == rsnet.check("~")["images"]


def test_numpys_numbers_can_be_settings_that_are_stored(vessels, tmp_path):
    options = {"tolerance": np.int64(2), "threshold": np.float32(0.25)}
    rsnet.score_files(vessels / "masks", vessels / "masks", out=tmp_path, **options)
    stored = json.loads((tmp_path / "scores.json").read_text())
    assert (stored["threshold"], stored["tolerance"]) == (0.25, 2)
    rsnet.export(dataclasses.replace(rsnet.load_model("vessels"), threshold=np.float32(0.25)), tmp_path / "m.rsnet")
    assert rsnet.load_model(tmp_path / "m.rsnet").threshold == 0.25


def test_a_web_address_is_refused_by_name(cli, tmp_path):
    address = "http://127.0.0.1:9/wall.jpg"
    (tmp_path / "list.csv").write_text(f"image,mask\n{address},{address}\n")
    for words in (["predict", address, "--model", "cracks", "--out", tmp_path], ["check", tmp_path / "list.csv"]):
        status, _, message = cli(*words)
        assert status == 1 and address in message and "local copy" in message
