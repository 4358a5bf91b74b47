from typer.testing import CliRunner

from tilewright.cli.main import app


def run(*args):
    return CliRunner().invoke(app, args)


def test_the_demo_checks_and_times_its_kernels_and_fills_the_cache():
    result = run("demo")
    assert result.exit_code == 0, result.output
    assert "Each result matches" in result.output
    assert "3 kernels" in run("cache").output
    assert "0 kernels" in run("cache", "--clear").output


def test_a_refusal_is_a_message(monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    result = run("demo")
    assert result.exit_code == 1
    assert "cannot find the C compiler no-such-compiler" in result.output


def test_the_version():
    assert run("--version").output.startswith("tilewright 0.")
