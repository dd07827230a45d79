import pytest
from typer.testing import CliRunner

import medtta
from medtta.cli.main import app
from medtta.demo import prepare_demo
from medtta.errors import InputError


def test_the_demo_trains_adapts_and_says_that_it_is_simulated(tmp_path, gpu):
    """On the pretend GPU, since the README's test runs it on the CPU."""
    result = CliRunner().invoke(app, ["demo", "--small", "--out", str(tmp_path)])
    assert result.exit_code == 0
    assert "simulated" in result.output
    assert "surface_coil" in result.output
    assert "commissioned." in result.output
    assert (tmp_path / "commissioned" / "surface_coil" / "config.yaml").exists()
    scores = medtta.load_results(tmp_path / "run").scores
    unadapted = scores.query("method == 'source'").groupby("site")["dice"].mean()
    assert unadapted["same_scanner"] > 0.5
    assert unadapted["same_scanner"] > unadapted.min() + 0.1

    config, model = tmp_path / "config.yaml", tmp_path / "model.safetensors"
    config.write_text(edited := config.read_text() + "# mine\n")
    trained = model.stat().st_mtime_ns
    assert prepare_demo(tmp_path, small=True) == config
    assert (config.read_text(), model.stat().st_mtime_ns) == (edited, trained)
    with pytest.raises(InputError, match="another size"):
        prepare_demo(tmp_path)


def test_the_demo_keeps_out_of_a_users_folder(tmp_path):
    (tmp_path / "config.yaml").write_text("mine")
    with pytest.raises(InputError, match="holds other files"):
        prepare_demo(tmp_path)
    assert [file.name for file in tmp_path.iterdir()] == ["config.yaml"]
