"""A script that cross-compiles the Triton kernels and prints their register and stack usage.

Usage: compile_kernels.py CAPABILITY [all]. Without `all`, it skips generated elementwise kernels.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import triton
from helpers.devices import use_meta_device
from helpers.splats import build_tiny_splats
from helpers.training import build_tiny_trainer
from triton.backends.compiler import GPUTarget

from real4d_hf.format.splat_file import SplatFile
from real4d_hf.generation.stereo import patchmatch_triton as stereo
from real4d_hf.generation.verification import triton_kernels as verification
from real4d_hf.splats.raster import triton as raster
from real4d_hf.splats.raster.formation import SplatLayer
from real4d_hf.splats.scene import SplatScene

CUOBJDUMP = Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump"
MATCHING_TYPES = (
    dict.fromkeys(["depths", "planes", "matrices", "centers", "points", "sums"], "*fp32")
    | dict.fromkeys(["statistics", "color_votes"], "*fp32")
    | dict.fromkeys(["max_perturbation", "log2_depth_ratio"], "fp32")
    | dict.fromkeys(["min_inverse_depth", "max_inverse_depth"], "fp32")
    | {
        "pixels": "*i32",
        "seeds": "*i64",
        "starts": "*i64",
        "labels": "*u8",
        "state": ("*fp32",) * 6,
        "BATCH_SIZE": "constexpr",
    }
    | {"device_inputs": stereo.DeviceStereoInputs("*i32", "*u8", "*i64", "*fp32", "*fp32", "*fp32")}
)
MATCHING_KERNELS = [
    (stereo.sweep_diagonals, {"BATCH_SIZE": stereo.PIXELS_PER_PROGRAM}),
    (verification.classify_pixels_kernel, {"BATCH_SIZE": stereo.PIXELS_PER_PROGRAM}),
    (verification.count_votes_kernel, {}),
]


def find_pointer_paths(type_names):
    """Yield the index path of each pointer type in the nested tuples of `type_names`."""
    for i, type_name in enumerate(type_names):
        if isinstance(type_name, tuple):
            yield from ((i, *path) for path in find_pointer_paths(type_name))
        elif type_name[0] == "*":
            yield (i,)


def compile_matching_kernel(target, kernel, constants):
    signature = {name: MATCHING_TYPES.get(name, "i32") for name in kernel.arg_names}
    aligned = {path: [["tt.divisibility", 16]] for path in find_pointer_paths(signature.values())}
    source = triton.compiler.ASTSource(kernel, signature, constants, aligned)
    return triton.compile(
        source, target, {"num_warps": stereo.WARP_COUNT, "enable_fp_fusion": True}
    )


def compile_splat_kernels(target, with_generated):
    """Return the kernels that training and rendering launch, with their real signatures."""
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: target,
    )
    triton.runtime.driver.set_active(driver)
    kernels = {}

    def compile_kernel(kernel, grid, *arguments, **options):
        if with_generated or kernel.fn.__name__ != "rows":
            compiled = kernel.run(*arguments, grid=grid, warmup=True, **options)
            kernels[compiled.hash] = compiled

    with tempfile.TemporaryDirectory() as directory, use_meta_device(compile_kernel) as device:
        for step in (0, 1, 6, 8) if with_generated else (8,):
            trainer = build_tiny_trainer(Path(directory), device)
            trainer.step = step
            next(trainer.run_steps(step + 1))
        scene = SplatScene(SplatFile(build_tiny_splats(), "scene.npz"), device)
        scene.render_frame(*scene.cameras["cam00"], (48, 64), 0)
        rows = scene.model.static["means"].new_empty(6 + raster.MAX_CHANNELS, 9)
        packed = raster.pack_splats(SplatLayer(rows[:6], rows[6:], rows[0]), (4096, 4096))
        lists = raster.list_pairs(packed, 99).get_lists()
        blended = raster.blend_tiles(packed, lists)
        raster.blend_tiles_backward(packed, lists, blended, blended.image)
    return list(kernels.values())


def measure_resources(compiled):
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "k.cubin").write_bytes(compiled.asm["cubin"])
        command = [CUOBJDUMP, "-res-usage", "k.cubin"]
        usage = subprocess.check_output(command, cwd=directory, text=True)
    counts = {name: int(value) for name, value in re.findall(r"(REG|STACK|LOCAL):(\d+)", usage)}
    return {"kernel": compiled.name, **counts}


if __name__ == "__main__":
    target = GPUTarget("cuda", int(sys.argv[1]), 32)
    kernels = [compile_matching_kernel(target, *each) for each in MATCHING_KERNELS]
    kernels += compile_splat_kernels(target, with_generated="all" in sys.argv[2:])
    print(json.dumps(list(map(measure_resources, kernels))))
