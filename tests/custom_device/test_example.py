from tests.cli.test_commands import ROOT, torchrun


def test_the_example_backend_gives_the_joined_batch():
    [(code, output, errors)] = torchrun(str(ROOT / "examples/custom_backend.py"))
    assert code == 0, errors
    differences = [float(line.split()[-1]) for line in output.splitlines()]
    assert len(differences) == 2 and max(differences) < 2e-5
