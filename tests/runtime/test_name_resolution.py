import shutil

from pupilmark.model import SHIPPED_MODELS_DIRECTORY, Model


def test_local_model_shadows_the_shipped_name_with_a_warning(tmp_path, monkeypatch, caplog):
    local_model = shutil.copytree(SHIPPED_MODELS_DIRECTORY / "default", tmp_path / "lowres")
    monkeypatch.chdir(tmp_path)
    assert Model.open("lowres").directory.samefile(local_model)
    assert "shadows the built-in" in caplog.text


def test_unrelated_local_directory_does_not_shadow_the_shipped_name(tmp_path, monkeypatch, caplog):
    (tmp_path / "default").mkdir()
    monkeypatch.chdir(tmp_path)
    assert Model.open("default").directory == SHIPPED_MODELS_DIRECTORY / "default"
    assert not caplog.text


def test_omitted_model_is_always_the_shipped_default(tmp_path, monkeypatch):
    shutil.copytree(SHIPPED_MODELS_DIRECTORY / "lowres", tmp_path / "default")
    monkeypatch.chdir(tmp_path)
    assert Model.open().directory == SHIPPED_MODELS_DIRECTORY / "default"


def test_names_match_in_any_letter_case():
    assert Model.open("LowRes").directory == SHIPPED_MODELS_DIRECTORY / "lowres"
