"""What a user gets from pip works away from the checkout, and imports no more than it must."""

import os
import shutil
import sys
import sysconfig
import textwrap
from importlib import metadata
from pathlib import Path

import pytest

import optimcore as oc
from tests.processes import CHECKOUT, output_of

PACKAGES = {"optimcore", "optimcore_cupy", "optimcore_numpy"}
PIP = (sys.executable, "-m", "pip", "--disable-pip-version-check")
# The dependencies and the build tools are those of the test environment, so nothing is fetched.
OFFLINE = ("--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir")


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A git repository of the working tree as it is now, so that builds leave nothing in it."""
    copy = tmp_path_factory.mktemp("source") / "optimcore"
    by_products = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist")
    shutil.copytree(CHECKOUT, copy, ignore=by_products)
    # Neither a developer's settings nor a git hook's GIT_DIR may reach this repository.
    env = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
    author = ("-c", "user.name=Test", "-c", "user.email=test@example.invalid")
    output_of("git", "init", cwd=copy, env=env)
    output_of("git", "add", ".", cwd=copy, env=env)
    output_of("git", *author, "commit", "-m", "Snapshot", cwd=copy, env=env)
    return copy


@pytest.fixture(scope="module", params=["wheel", "git"])
def installed(request, repository, tmp_path_factory):
    """The folder that pip installed the package into."""
    folder = tmp_path_factory.mktemp(request.param)
    if request.param == "wheel":
        output_of(*PIP, "wheel", *OFFLINE, repository, cwd=folder)
        (source,) = folder.glob("*.whl")
    else:
        source = f"git+{repository.as_uri()}"
    output_of(*PIP, "install", *OFFLINE, "--target", "site", source, cwd=folder)
    return folder / "site"


def run_python(code, cwd):
    return output_of(sys.executable, "-c", textwrap.dedent(code), cwd=cwd)


def test_an_installed_copy_runs_a_fused_step(installed, tmp_path):
    code = """
        import sys
        import numpy as np
        import optimcore as oc

        w = np.ones(100, np.float32)
        oc.Adam([w], lr=0.25, fused=True).step([np.ones_like(w)])
        np.testing.assert_allclose(w, 0.75, rtol=1e-6)
        print(oc.__file__, sys.modules["optimcore_numpy"].__file__, sep="\\n")
    """
    # With -S no .pth file is read, and those are how an editable install reaches the checkout.
    path = [str(installed), sysconfig.get_path("purelib"), sysconfig.get_path("platlib")]
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(path)}
    output = output_of(sys.executable, "-S", "-c", textwrap.dedent(code), cwd=tmp_path, env=env)
    assert {Path(file).parent for file in output.splitlines()} == {
        installed / "optimcore",
        installed / "optimcore_numpy",
    }


def test_the_cuda_headers_are_installed(installed):
    shipped = {path.name for path in (installed / "optimcore_cupy").glob("*.cuh")}
    assert (
        shipped == {path.name for path in CHECKOUT.glob("backends/optimcore_cupy/*.cuh")} != set()
    )


def test_only_our_packages_are_installed(installed):
    assert {path.name for path in installed.iterdir() if path.suffix != ".dist-info"} == PACKAGES


def test_each_package_is_marked_as_typed(installed):
    assert {marker.parent.name for marker in installed.glob("*/py.typed")} == PACKAGES


def test_the_version_is_the_distributions(installed):
    (distribution,) = metadata.distributions(path=[str(installed)])
    assert distribution.version == oc.__version__


def test_the_export_lists_are_installed(installed):
    shipped, ours = (
        {path.relative_to(root) for path in root.glob("optimcore/**/*.pyi")}
        for root in (installed, CHECKOUT)
    )
    assert shipped == ours != set()


@pytest.mark.parametrize("statement", ["import optimcore", "from optimcore import *"])
def test_importing_loads_no_compiler_and_no_framework(statement, tmp_path):
    loaded = set(run_python(f"{statement}; import sys; print(*sys.modules)", tmp_path).split())
    assert "optimcore" in loaded
    assert not loaded & {"cupy", "jax", "llvmlite", "mpi4py", "optimcore_numpy", "scipy", "torch"}


def test_a_function_is_not_hidden_by_the_file_that_it_is_named_after(tmp_path):
    code = """
        import importlib, inspect, pathlib, pkgutil
        import optimcore as oc

        for stub in pathlib.Path(oc.__file__).parent.glob("*/__init__.pyi"):
            package = getattr(oc, stub.parent.name)
            for info in pkgutil.iter_modules(package.__path__):
                importlib.import_module(f"{package.__name__}.{info.name}")
            assert not [n for n in package.__all__ if inspect.ismodule(getattr(package, n))]
        print(oc.contrib.sam.__name__)
    """
    assert run_python(code, tmp_path).strip() == "sam"


def test_a_transformation_pickles_before_any_optimizer_is_loaded(tmp_path):
    code = """
        import pickle
        import numpy as np
        import optimcore as oc

        tx = pickle.loads(pickle.dumps(oc.sgd(0.5)))
        print(tx.update(np.ones(1), tx.init(np.ones(1)))[0])
    """
    assert run_python(code, tmp_path).strip() == "[-0.5]"


def test_the_toolbox_loads_on_first_use(tmp_path):
    code = """
        import sys
        import numpy as np
        import optimcore as oc

        oc.AdamW(np.ones(3), clip_norm=1.0).step(np.ones(3))
        names = "assignment losses monte_carlo perturbations projections second_order".split()
        assert not [name for name in names if f"optimcore.{name}" in sys.modules]
        assert set(names) < set(dir(oc))
        print(all(getattr(oc, name) is sys.modules[f"optimcore.{name}"] for name in names))
    """
    assert run_python(code, tmp_path).strip() == "True"


def test_without_llvmlite_steps_are_eager_and_say_why(tmp_path):
    code = """
        import sys
        sys.modules["llvmlite"] = None  # Makes its import fail.
        import numpy as np
        import optimcore as oc

        w = np.ones(100, np.float32)
        opt = oc.Adam([w], lr=0.25)
        opt.step([np.ones_like(w)])
        np.testing.assert_allclose(w, 0.75, rtol=1e-6)
        print(opt.explain())
    """
    explanation = run_python(code, tmp_path)
    assert "eager" in explanation.lower()
    assert "llvmlite" in explanation
