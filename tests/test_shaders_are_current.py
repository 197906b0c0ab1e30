from pathlib import Path

from vkcore.kernel import glsl

ROOT = Path(__file__).parent.parent
FOLDERS = [ROOT / name for name in ("shaders", "vkcore", "plugins", "examples")]


def test_spirv_was_built_from_todays_sources():
    sources = [source for folder in FOLDERS for source in glsl.find_sources(folder)]
    assert sources
    assert [source for source in sources if not glsl.is_current(source)] == [], "run `vkcore build-shaders`"


def test_all_spirv_has_a_source():
    built = [path for folder in FOLDERS for path in folder.rglob("*.spv")]
    assert [path for path in built if not path.with_suffix(".comp").is_file()] == []
