"""Builds real models' pipelines with AMD's and Intel's shader compilers, which need no card.

    scripts/vendor-drivers DRIVERS [--intel]
    python benchmarks/vendor_compilers.py DRIVERS [GPU ...]

It prints each kernel's registers and spills. It fails on a compile error, on a conversion to half that truncates, and
on a spill in a kernel that does a model's main work. Nothing is executed, so it says nothing of results or speed.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np

AMD = {"polaris10": "GCN 4", "renoir": "a GCN 5 APU", "navi21": "RDNA 2", "navi31": "RDNA 3"}
INTEL = {"skl": "Gen 9", "tgl": "Xe", "dg2": "Arc A", "mtl": "Meteor Lake", "lnl": "Xe 2"}
HOT = re.compile("mat|few_rows|grouped|attend|convolution")
PROMPTS = (1, 8, 512)  # tokens, which reach the kernels for one row, for a few and for many
_SHAPING = re.compile("^(TILE_(ROWS|COLS|DEPTH)|BITS|BLOCKS|UNROLL|ROWS|LANES|DIM|TILE|OWN_ROWS|HEADS|PASSES)$")
_PATTERNS = {
    "registers": r"^VGPRs: (\d+)",
    # AMD counts spilled registers, and the bytes of arrays that it keeps in memory. Intel counts the stores.
    "spills": r"^Spilled VGPRs: (\d+)|^Scratch size: (\d+)|(\d+):\d+ spills:fills",
}


def environment(drivers: Path, gpu: str) -> dict[str, str]:
    driver, shim = ("radeon", "amdgpu") if gpu in AMD else ("intel", "intel")
    (libraries,) = drivers.glob("usr/lib/*-linux-gnu")
    (manifest,) = map(str, drivers.glob(f"usr/share/vulkan/icd.d/{driver}_icd*.json"))
    if not (preload := libraries / f"lib{shim}_noop_drm_shim.so").exists():
        raise SystemExit(f"{preload} is missing. Run scripts/vendor-drivers with --intel.")
    return os.environ | {
        "VK_DRIVER_FILES": manifest,
        "VK_ICD_FILENAMES": manifest,
        "LD_LIBRARY_PATH": str(libraries),
        "LD_PRELOAD": str(preload),
        "AMDGPU_GPU_ID": gpu,
        "INTEL_STUB_GPU_PLATFORM": gpu,
        "RADV_DEBUG": "shaders,shaderstats,nocache",
        "INTEL_DEBUG": "cs",
        "MESA_SHADER_CACHE_DISABLE": "true",
        "VKCORE_CHECK": "0",
    }


def read_listing(text: str) -> dict[str, int]:
    """What a compiler printed of one pipeline."""
    found = {
        name: [int(max(match.groups(""))) for match in re.finditer(pattern, text, re.MULTILINE)]
        for name, pattern in _PATTERNS.items()
    }
    if not found["spills"]:
        raise SystemExit(f"The compiler printed no statistics:\n{text[-1000:]}")
    truncations = len(re.findall(r"v_cvt_pk_?rtz_f16_f32", text))
    return {name: max(counts, default=0) for name, counts in found.items()} | {"truncations": truncations}


def build_pipelines(programs: Path) -> list[dict[str, Any]]:
    """Calls each program on the device that the environment names, and reads what each new pipeline printed."""
    from vk_llm.decoder import Decoder

    import vkcore
    from vkcore.runtime import recording
    from vkcore.runtime.vulkan.pipelines import Pipelines
    from vkcore.runtime.vulkan.pruning import prune

    rows, names, variants_of = [], {}, recording.variants_of

    def named_variants(*args: Any) -> Any:
        variants = variants_of(*args)
        names.update({variant: template.dispatch.shader for template, variant in variants.items()})
        return variants

    def create_in_turn(pipelines: Any, variants: list[Any]) -> Any:
        for variant in variants:
            with tempfile.TemporaryFile("w+") as listing, open(os.dup(2)) as stderr:
                os.dup2(listing.fileno(), 2)
                try:
                    pipeline = pipelines._create(variant._replace(code=prune(*variant)))
                finally:
                    os.dup2(stderr.fileno(), 2)
                listing.seek(0)
                if shader := names.get(variant):
                    values = {key: int.from_bytes(value, "little") for key, value in variant.constants}
                    constants = {key: values.get(number) for key, (number, _) in shader.interface.constants.items()}
                    constants = {key: value for key, value in constants.items() if value and _SHAPING.search(key)}
                    rows.append(
                        {"kernel": shader.name, "workgroup": values[0]} | read_listing(listing.read()) | constants
                    )
            yield variant, pipeline

    with patch.object(recording, "variants_of", named_variants), patch.object(Pipelines, "_create_all", create_in_turn):
        for path in sorted(programs.glob("*.vkp")):
            with vkcore.load(path) as model:
                if path.with_suffix(".npz").exists():
                    model(*np.load(path.with_suffix(".npz")).values())
                    continue
                for tokens in PROMPTS:
                    list(Decoder(model, context=1024, prepare=False).generate([1] * tokens, 1, position=0))
    return rows


def report(gpu: str, rows: list[dict[str, Any]]) -> bool:
    """Prints a line for each hot kernel and each fault. Returns whether there is no fault."""
    print(f"\n{gpu}, {(AMD | INTEL)[gpu]}: {len(rows)} pipelines")
    for kernel in sorted({row["kernel"] for row in rows if HOT.search(row["kernel"]) or row["spills"]}):
        own = [row for row in rows if row["kernel"] == kernel]
        registers, spills = (max(row[name] for row in own) for name in _PATTERNS)
        print(f"  {kernel:22} {len(own):3} variants, {registers or '?':>3} registers, {spills} spills")
    faults = [row for row in rows if row["truncations"] or (row["spills"] and HOT.search(row["kernel"]))]
    for text in dict.fromkeys(" ".join(f"{key}={value}" for key, value in row.items()) for row in faults):
        print("  FAULT:", text)
    return bool(rows) and not faults


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("drivers", type=Path)
    parser.add_argument("gpus", nargs="*", default=list(AMD), metavar="GPU", help=", ".join(AMD | INTEL))
    parser.add_argument("--keep", type=Path, help="use the programs in this folder, and leave them there")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        print(json.dumps(build_pipelines(options.keep)))
        return
    with tempfile.TemporaryDirectory() as temporary:
        programs = options.keep or Path(temporary)
        if not (programs / "diffusion.vkp").exists():
            import vendor_programs

            vendor_programs.write_all(programs)

        def rows_of(gpu: str) -> Any:
            command = [sys.executable, __file__, options.drivers, "--child", "--keep", programs]
            env = environment(options.drivers.resolve(), gpu) | {"VKCORE_CACHE": tempfile.mkdtemp(dir=temporary)}
            done = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
            if done.returncode:
                raise SystemExit(f"{gpu}: building failed with status {done.returncode}.\n{done.stderr[-3000:]}")
            return json.loads(done.stdout.splitlines()[-1])

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            passed = list(map(report, options.gpus, pool.map(rows_of, options.gpus)))
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
