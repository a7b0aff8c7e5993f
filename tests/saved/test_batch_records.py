"""A batch that an earlier release finished still counts as finished."""

import json
import os
from pathlib import Path

import pytest

from widrow.cli import main

# The keys that release 0.1.0 computed for the recording below.
RELEASED_KEYS = {
    "--reference noise": ("33adb37b81ddf0e99e7e4f26ae985d3a8802466890644e6eb7806ab199132e98"),
    "--hum 50 --fs 250 --live --delay 0": ("ae9286c57a8ef16dc4c03b4eca2f8cb720c2e2189184f3de1590f709a993390d"),
    "-r noise --taps 4 --method lms --mu 0.1": ("ea190cca4cad6462b5a1a2c33b61ee35494e34f3d9a1cfaeecf87cf50dc48b0b"),
    "-r noise --taps 4 --method nlms": ("e1ab65230ffd781a32f04e98e3d11b5d6e7308ebfbe6fb4fbed9d66d8393ece9"),
    "-r noise --taps 4 --method rls": ("fe9b773d8fb1b7985326090550d558e9d767a9780db9457acad188543dbe903e"),
    "-r noise --taps 4 --method proportionate-nlms": (
        "630676f3b0e306802ad04cc0e3bb7c1a800ee55acf808f4657c68f513581fd1f"
    ),
    "-r noise --taps 4 --method affine-projection": (
        "747dff8df973a718040d2e9e655850832786bfcc7ea5ce377918504db16b73d6"
    ),
    "-r noise --taps 4 --method gngd": ("c77f849dec7ea06a63aa3aa14b4b733cafbff852587d141f7799e488747f3265"),
    "-r noise --taps 4 --method lattice-rls": ("e962d9f86e9f2d57bf7e858d12b16d03bfebfc4fc87a7185cf81891fab78eeca"),
    "-r noise --taps 4 --method kalman": ("031d1c19174128dc6fd6cee9f396c9a880a1f88d16cbe68aef27540941081f1e"),
    "-r noise --taps 4 --method frequency-domain-lms": (
        "6e06f173c0ac325560eb8d88b1978383ca8ff38a56330c0fa1158b7cec6ad161"
    ),
    "-r noise --taps 4 --method frequency-domain-kalman": (
        "c08e436e669d7bd6d7b05248028ee92ca175c8f747704cefdd8fd22bea52f435"
    ),
}


@pytest.mark.parametrize("options", RELEASED_KEYS)
def test_a_completion_record_of_release_0_1_0_matches_only_its_own_options(options, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("lead.csv").write_bytes(b"lead,noise\n1,2\n")
    os.utime("lead.csv", ns=(10**18, 10**18))
    Path("out/.widrow").mkdir(parents=True)
    Path("out/lead.csv").write_text("finished")
    Path("out/.widrow/lead.csv").write_text(json.dumps({"key": RELEASED_KEYS[options], "summary": None}))
    arguments = ["cancel", "lead.csv", *options.split(), "-o", "out/", "--jobs", "1", "--json"]
    for extra_arguments, expected in (([], "skipped"), (["--primary", "lead"], "failed")):
        main([*arguments, *extra_arguments])
        assert json.loads(capsys.readouterr().out)["files"][0]["status"] == expected
    assert Path("out/lead.csv").read_text() == "finished"
