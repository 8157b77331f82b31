import ast
from pathlib import Path

import fedloom
from fedloom.config.algorithms import ALGORITHMS


def test_only_algorithms_and_config_hold_an_algorithms_name():
    package = Path(fedloom.__file__).parent
    holders = set()
    for path in package.rglob("*.py"):
        constants = {node.value for node in ast.walk(ast.parse(path.read_bytes())) if isinstance(node, ast.Constant)}
        if constants & ALGORITHMS.keys():
            holders.add(path.relative_to(package).parts[0])
    assert holders == {"algorithms", "config"}
