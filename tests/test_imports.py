"""The import graph is acyclic and layered, and the commands of a login node load no heavy library."""

import ast
import graphlib
import os
import pkgutil
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

import advattack
from advattack.experiment.families import FAMILIES

PACKAGE_DIRECTORY = Path(advattack.__file__).parent
# A component (a subpackage or top-level module) imports only from the layers below its own. The components
# joined by "+" may also import each other's modules.
LAYERS = [
    "__main__",
    "cli",
    "__init__",
    "api",
    "result",
    "repair",
    "evaluation",
    "config",
    "cluster",
    "natural",  # it reuses the latent family's searches and fitness functions
    "latent pixel tabular",
    "experiment",
    "validation",
    "tasks",  # a task loads its own model and annotations
    "models+training",  # a bundled model without weights is trained on first use
    "data perturbations",
    "reporting",
    "storage",
    "cores hardware imaging spreadsheet",
    "files settings",
    "errors version",
]
LAYER_INDICES = {
    name: index for index, layer in enumerate(LAYERS) for name in layer.replace("+", " ").split()
}
LIBRARY_OWNERS = {"hydra": "config", "omegaconf": "config", "argparse": "cli"}


def read_imports(package_directory):
    """Return {module: names that it imports}, including imports in functions and under TYPE_CHECKING."""
    paths = {}
    for path in package_directory.rglob("*.py"):
        components = path.relative_to(package_directory.parent).with_suffix("").parts
        paths[".".join(components).removesuffix(".__init__")] = path
    imports = {module: set() for module in paths}
    for module, path in paths.items():
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                imports[module].update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{path} has a relative import"
                for alias in node.names:
                    submodule = f"{node.module}.{alias.name}"
                    imports[module].add(submodule if submodule in paths else node.module)
    return imports


def find_cycle(imports):
    """Return the modules of one import cycle, or None."""
    try:
        graphlib.TopologicalSorter(imports).prepare()
    except graphlib.CycleError as error:
        return error.args[1][::-1]
    return None


def find_dependencies(imports, module):
    """Return the names that `module` imports, directly or transitively."""
    dependencies, pending = set(), [module]
    while pending:
        new_names = imports.get(pending.pop(), set()) - dependencies
        dependencies |= new_names
        pending += new_names
    return dependencies


def get_component(module):
    return f"{module}.__init__".split(".")[1]


def run_script(script, *arguments, **options):
    command = [sys.executable, "-c", script, *arguments]
    process = subprocess.run(command, capture_output=True, text=True, **options)
    assert process.returncode == 0, process.stderr[-1000:]


@pytest.fixture(scope="module")
def imports():
    return read_imports(PACKAGE_DIRECTORY)


def test_modules_have_no_import_cycle(imports):
    assert find_cycle(imports) is None


@pytest.mark.parametrize(
    "source",
    [
        "import package.first",
        "def load():\n    from package import first",
        "if TYPE_CHECKING:\n    from package.first import Name",
    ],
)
def test_planted_cycle_is_detected(tmp_path, source):
    package_directory = tmp_path / "package"
    (package_directory / "inner").mkdir(parents=True)
    (package_directory / "first.py").write_text("from package.inner import Name")
    (package_directory / "inner/__init__.py").write_text("from package.inner.last import Name")
    (package_directory / "inner/last.py").write_text("import os")
    assert find_cycle(read_imports(package_directory)) is None
    (package_directory / "inner/last.py").write_text(source)
    cycle = find_cycle(read_imports(package_directory))
    assert set(cycle) == {"package.first", "package.inner", "package.inner.last"}


def test_components_import_only_lower_layers(imports):
    assert {get_component(module) for module in imports} == set(LAYER_INDICES), "Update LAYERS."
    violations = []
    for module, names in imports.items():
        component = get_component(module)
        for name in names & imports.keys():
            is_lower = LAYER_INDICES[get_component(name)] > LAYER_INDICES[component]
            is_peer = "+".join(sorted({component, get_component(name)})) in (component, *LAYERS)
            if not (is_lower or is_peer):
                violations.append(f"{module} -> {name}")
    assert not violations, "\n".join(sorted(violations))


@pytest.mark.parametrize("family", FAMILIES)
def test_config_does_not_import_its_runner(imports, family):
    assert f"advattack.{family}.config" in find_dependencies(imports, f"advattack.{family}.runner")
    assert f"advattack.{family}.runner" not in find_dependencies(imports, f"advattack.{family}.config")


@pytest.mark.parametrize("component", ["reporting", "cluster", "storage", "experiment"])
def test_shared_component_imports_no_family(imports, component):
    modules = [module for module in imports if get_component(module) == component]
    names = set().union(*(imports[module] for module in modules)) & imports.keys()
    assert names
    assert not {get_component(name) for name in names} & set(FAMILIES)


@pytest.mark.parametrize(("library", "owner"), LIBRARY_OWNERS.items())
def test_library_is_imported_by_one_component(imports, library, owner):
    importers = set()
    for module, names in imports.items():
        if any(name.partition(".")[0] == library for name in names):
            importers.add(get_component(module))
    assert importers == {owner}


def test_repair_stays_callable_after_its_submodules_are_imported(imports):
    """`advattack.repair` names both a function and a subpackage."""
    submodules = [module for module in imports if module.startswith("advattack.repair.")]
    assert submodules
    for module in submodules:
        __import__(module)
    assert advattack.repair is pkgutil.resolve_name("advattack.api:repair")


def test_reports_and_exports_of_stored_attacks_load_no_torch(tmp_path):
    script = """
import importlib, sys, advattack
from advattack.experiment.families import FAMILIES
for family in ("latent", "pixel", "tabular"):
    assert advattack.export(f"{sys.argv[1]}/{family}", to=family) and "torch" not in sys.modules, family
for family in FAMILIES:
    importlib.import_module(f"advattack.{family}.report")
    assert "torch" not in sys.modules, f"{family}.report"
"""
    run_script(script, Path(__file__).parent / "fixtures/format1", cwd=tmp_path)


def test_submit_loads_no_heavy_library(tmp_path):
    script = """
import sys
from advattack.cli.main import main
for overrides in sys.argv[1:]:
    assert main(["submit", "--dry-run", *overrides.split()]) == 0
    assert not {"torch", "sklearn", "xgboost", "matplotlib", "onnxruntime"} & set(sys.modules), overrides
"""
    cases = [
        "search=ea,mils,random,guided",
        "search=fgsm,pgd,cw",
        "dataset=adult search=evade,ctgan_smote",
        "space=natural dataset=images dataset.path=images classifier=hub classifier.name=resnet18",
    ]
    (tmp_path / "images").mkdir()
    Image.new("RGB", (32, 32)).save(tmp_path / "images" / "black.png")
    run_script(script, *cases, cwd=tmp_path, env=os.environ | {"PATH": ""})
