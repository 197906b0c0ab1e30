import pytest


@pytest.fixture
def install(tmp_path):
    """Writes a distribution into tmp_path/site as pip would, from its package's source and its entry points."""

    def write(name, source, entry_points, requires=("vkcore",)):
        site, module = tmp_path / "site", name.replace("-", "_")
        (site / module).mkdir(parents=True, exist_ok=True)
        if source is not None:
            (site / module / "__init__.py").write_text(source)
        record = site / f"{module}-1.0.dist-info"
        record.mkdir()
        lines = ["Metadata-Version: 2.1", f"Name: {name}", "Version: 1.0", *(f"Requires-Dist: {r}" for r in requires)]
        (record / "METADATA").write_text("\n".join(lines) + "\n")
        (record / "entry_points.txt").write_text(entry_points)
        return site / module

    return write
