import pytest

import widrow
from widrow.io.atomic import write_all_atomically, write_atomically
from widrow.io.channels import select_channels


def test_interrupted_write_keeps_old_file_and_removes_temporary_files(tmp_path):
    (tmp_path / "a.txt").write_text("old")
    with pytest.raises(KeyboardInterrupt), write_atomically(tmp_path / "a.txt") as temporary_path:
        temporary_path.write_text("new")
        raise KeyboardInterrupt
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"a.txt": "old"}


def test_write_all_atomically_writes_nothing_if_one_output_exists(tmp_path):
    (tmp_path / "b").write_text("old")
    with (
        pytest.raises(widrow.WidrowError, match="exists"),
        write_all_atomically([tmp_path / "a", tmp_path / "b"], force=False) as temporary_paths,
    ):
        for temporary_path in temporary_paths:
            temporary_path.write_text("new")
    assert [path.name for path in tmp_path.iterdir()] == ["b"]


def test_write_atomically_preserves_symlink_and_permissions(tmp_path):
    private_path, link_path = tmp_path / "private", tmp_path / "link"
    private_path.touch(0o600)
    link_path.symlink_to(private_path)
    with write_atomically(link_path) as temporary_path:
        temporary_path.write_text("new")
    assert (link_path.is_symlink(), private_path.read_text(), private_path.stat().st_mode & 0o777) == (
        True,
        "new",
        0o600,
    )


CHANNELS = ["Fp1", "Fp2", "1", "x, y", "acc[0]", "twin", "twin"]


@pytest.mark.parametrize(
    ("selectors", "expected"),
    [(["FP2"], [1]), (["fp*"], [0, 1]), (["1"], [2]), (["4-5,2", "2"], [3, 4, 1]), (["x, y"], [3]), (["acc[0]"], [4])],
)
def test_select_channels_matches_names_patterns_and_numbers(selectors, expected):
    assert select_channels(CHANNELS, selectors, "a.csv") == expected


@pytest.mark.parametrize(
    ("selector", "message"), [("Cz", "1 Fp1, 2 Fp2"), ("0", "no channel"), ("6-9", "no channel"), ("twin", "6 and 7")]
)
def test_select_channels_rejects_unknown_or_ambiguous_selector(selector, message):
    with pytest.raises(widrow.WidrowError, match=message):
        select_channels(CHANNELS, [selector], "a.csv")
