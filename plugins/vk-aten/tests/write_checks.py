"""Run this to write the plugin's cases for `vkcore check`."""

from pathlib import Path

import torch
from torch.nn import functional as F

from vkcore.testing import periodic, write_check

FOLDER = Path(__file__).parent.parent / "vk_aten" / "checks"
PLUGINS = ["vk-aten"]


def write(name, model, *args, **options):
    write_check(FOLDER / f"{name}.npz", model, args, plugins=PLUGINS, **options)


def linears(*args):
    return [F.linear(x, weight) for x, weight in zip(args[::2], args[1::2], strict=True)]


def operands(*sizes):
    return [periodic(lines, depth) for rows, cols, depth in sizes for lines in (rows, cols)]


def write_halves(name, *sizes, **options):
    def reference(*args):  # PyTorch is slow at halves.
        return [y.half() for y in linears(*(x.float() for x in args))]

    write(name, linears, *(x.half() for x in operands(*sizes)), reference=reference, **options)


def elementwise(x, y, n):
    return F.gelu(x) * y, x.sin().exp(), torch.lgamma(x.abs() + 3), (n * 2**33 + 5) // 7, x > y


def moving(x, indices):
    rows = indices[:, 0]
    joined, padded = torch.cat([x.T, x[:, :50].T.flip(1), x.T[:3]]), F.pad(x, (3, 2), "reflect")
    return joined, padded, x[rows], x.scatter_add(0, indices, x)


def sorting(x, wanted):
    values, order = x.sort(stable=True)
    return values, order, torch.searchsorted(values, wanted), x.topk(5).values


def norms(x, odd, image, gains):
    last = image.permute(0, 3, 1, 2)
    layer = F.layer_norm(x, x.shape[1:], gains), F.layer_norm(odd, odd.shape[1:])
    return *layer, odd.softmax(1), F.group_norm(last, 8, gains[:64], gains[64:128])


def reductions(x, long):
    return x.sum(0), x.amax(1), x.argmax(1), (long + 1).sum(), x.cumsum(1), (long + 1).cumsum(0)


torch.manual_seed(0)
# The second mat-vec is so narrow that a workgroup shares each row. The second tiled product has its depth split.
write("matvec", linears, *operands((1, 1031, 1024), (3, 6, 4100)))
write_halves("matvec-half", (2, 1031, 1024))
write("tiles", linears, *operands((130, 67, 101), (9, 33, 9000)))
write_halves("tiles-half", (130, 197, 200), (20, 64, 8192))
write("integer-product", torch.mm, periodic(19, 70, below=2000) - 1000, periodic(70, 33, below=2**40))
write("elementwise", elementwise, periodic(37, 129), periodic(129), periodic(1001, below=2000) - 1000)
write("narrow-floats", lambda x, y: (x * 3 + 1, y * 3 + 1), periodic(37, 19).half(), periodic(37, 19).bfloat16())
write("moving", moving, periodic(70, 67), periodic(70, 67, below=70))
# A range of fixed length would become a constant.
write("range", lambda x: x + torch.arange(x.shape[0]), periodic(301), dynamic_shapes=({0: torch.export.Dim("n")},))
write("sorting", sorting, periodic(3, 2500), periodic(3, 40))
write("norms", norms, periodic(9, 256), periodic(5, 3001), periodic(2, 17, 19, 64), periodic(256))
write("reductions", reductions, periodic(131, 200), periodic(70_001))
# The larger matrix is 256 MiB, which is more than any GPU's cache holds.
write_halves("bandwidth-small", (1, 2048, 4096), measures="bandwidth")
write_halves("bandwidth-large", (1, 32768, 4096), measures="bandwidth")
write_halves("flops-small", (512, 512, 512), measures="flops")
write_halves("flops-large", (4096, 4096, 2048), measures="flops")
