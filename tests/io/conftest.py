import pytest


@pytest.fixture
def change_to_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
