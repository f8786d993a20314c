"""What can be shown of the GPU path on a CPU, beyond the suite that all backends share."""

import re
import sys

import machine_code
import pytest
import torch
from absent_gpu import AbsentGpu, stand_in, step_ops

from llamita.kernels.batch import Segment
from llamita.kernels.device import probe
from llamita.kernels.dispatch.selection import Selection
from llamita.kernels.errors import LlamitaError
from llamita.kernels.gpu.backend import Triton
from llamita.kernels.gpu.cublas import CublasFloat16
from llamita.kernels.gpu.cublas_bf16 import Cublas
from llamita.kernels.gpu.gluon.backend import Gluon
from llamita.kernels.gpu.launch import Kernel
from llamita.kernels.gpu.scaled_mm import ScaledMm
from llamita.kernels.gpu.widen import E4M3_TO_BF16
from llamita.kernels.ops import Attention, Linear
from llamita.kernels.reference import Reference
from llamita.kernels.torch_attention import Sdpa
from llamita.model.config import Config

pytestmark = pytest.mark.skipif(
    torch.cuda.is_available(), reason="with a GPU, the kernels run for real"
)


@pytest.fixture
def bf16_dot(monkeypatch):
    stand_in(monkeypatch)


@pytest.mark.parametrize(
    ("arch", "backend", "format", "kv_format", "prompt", "tolerance"),
    [
        ("sm_90", Triton, "fp8", "bf16", 5, 0.03),
        ("sm_90", Triton, "int8", "int8", 20, 0.03),
        ("sm_80", Triton, "fp6", "bf16", 20, 0.03),
        ("sm_80", Triton, "int4", "bf16", 5, 0.03),
        ("gfx942", Triton, "bf16", "bf16", 5, 0.03),
        ("sm_90", ScaledMm, "fp8", "bf16", 5, 0.1),
        ("gfx942", ScaledMm, "fp8", "bf16", 5, 0.1),
        ("sm_75", CublasFloat16, "fp8", "bf16", 20, 0.03),
    ],
)
def test_a_step_with_a_gpus_types_layout_and_splits(
    bf16_dot, monkeypatch, arch, backend, format, kv_format, prompt, tolerance
):
    # With AMX it takes FP8 products, but not AMD's FP8.
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    device, config = AbsentGpu(arch), Config(100, 96, 512, 1, 3, 1, 32, 512)

    def logits(linear, attention):
        ops = step_ops(device, config, format, 16 if prompt < 16 else 32, kv_format)
        torch.manual_seed(0)
        cache = next(op.cache for op in ops if isinstance(op, Attention))
        cache.write(torch.arange(400), *torch.full((2, 400, 1, 32), torch.nan))
        cache.write(torch.arange(300), *torch.randn(2, 300, 1, 32))
        ops[0].batch.fill([Segment([7], 300, range(10), 1), Segment(range(prompt), 0, [11], 2)])
        for op in ops:
            (attention if isinstance(op, Attention) else linear).bind(op)()
        return ops[-1].logits[:3]

    expected = logits(Reference(device), Sdpa(device))
    assert (logits(backend(device), Triton(device)) - expected).norm() < tolerance * expected.norm()


@pytest.mark.parametrize(
    ("format", "rows"), [("fp8", 16), ("fp8", 128), ("int8", 128), ("fp8", 256)]
)
@pytest.mark.parametrize("name", ["gate_up", "down"])  # with a norm and without
def test_every_tile_on_sm_90_reorders_weights_and_activations_alike(
    bf16_dot, monkeypatch, format, rows, name
):
    """Neither width is a whole run of 64, and whatever the kernels do not write in their scratch memory is NaN."""
    device, live = AbsentGpu("sm_90"), rows - 7
    ops = step_ops(device, Config(100, 24, 528, 1, 3, 1, 32, 512), format, rows)
    op = next(op for op in ops if isinstance(op, Linear) and op.name == name)
    op.live.host[0] = live
    op.x.copy_(torch.randn(op.x.shape, generator=torch.Generator().manual_seed(0)))

    def product(launch):
        op.out.zero_()
        launch()
        return op.out.float().clone()

    expected, backend = product(Reference(device).bind(op)), Triton(device)
    take = backend.scratch.take
    monkeypatch.setattr(
        backend.scratch, "take", lambda *arguments: take(*arguments).fill_(torch.nan)
    )
    for config in backend.configs(op):
        got = product(backend.bind(op, config))
        assert ((got - expected).norm(dim=1) < 0.03 * expected.norm(dim=1))[:live].all(), config
        assert not got[live:].any(), config


@pytest.mark.parametrize(
    ("arch", "backend", "format", "reason"),
    [
        ("sm_80", ScaledMm, "fp8", "FP8 tensor cores"),
        ("gfx90a", ScaledMm, "fp8", "FP8 tensor cores"),
        ("sm_90", ScaledMm, "int8", "fp8 weights only"),
        ("sm_75", Triton, "fp8", "start at sm_80"),
        ("sm_90", Triton, "f32", "no kernel for f32"),
        ("sm_100", Gluon, "fp8", "made for sm_90"),
        ("sm_90", Triton, "int4", None),
        ("sm_89", ScaledMm, "fp8", None),
        ("gfx942", ScaledMm, "fp8", None),
        ("sm_120", Triton, "fp6", None),
    ],
)
def test_backends_say_why_a_gpu_cannot_run_them(monkeypatch, arch, backend, format, reason):
    monkeypatch.delenv("TRITON_INTERPRET")
    said = backend(AbsentGpu(arch)).unavailable(format)
    assert reason in said if reason else said is None


@pytest.mark.parametrize(
    "request_",
    [
        {"attention": "cublaslt"},
        {"attention": "triton"},
        {"linear": "scaled_mm"},
        {"linear": "cublas"},
        {"linear": "gluon"},
    ],
)
def test_asking_for_a_gpu_backend_on_a_cpu_is_an_error(monkeypatch, request_):
    monkeypatch.delenv("TRITON_INTERPRET")
    with pytest.raises(LlamitaError, match="cannot run here: it needs a GPU"):
        Selection(probe("cpu"), "fp8", **request_)


@pytest.mark.parametrize("arch", ["sm_75", "sm_90"])
def test_auto_takes_cublas_on_an_old_gpu_or_without_triton(monkeypatch, caplog, arch):
    monkeypatch.delenv("TRITON_INTERPRET")
    if arch == "sm_90":
        monkeypatch.setitem(sys.modules, "triton", None)
        for name in [
            name
            for name in sys.modules
            if re.match(r"llamita\.kernels\.gpu\.(.*backend|cublas)", name)
        ]:
            monkeypatch.delitem(sys.modules, name)
    selection = Selection(AbsentGpu(arch), "int4")
    assert selection.pick(1, 1) == ("sdpa", "cublas")
    assert type(selection.registry.get("linear", "cublas")).__name__ == CublasFloat16.__name__
    assert "Using the slower cublas linear backend, because triton cannot run" in caplog.text


def test_cublas_holds_one_copy_of_a_weight_and_survives_massive_activations():
    device = AbsentGpu("sm_75")
    ops = step_ops(device, Config(100, 96, 512, 1, 3, 1, 32, 512), "bf16", 1)
    op = next(op for op in ops if isinstance(op, Linear) and op.name == "down")
    op.live.host[0], op.x[0, 7] = 1, 2**19
    backend = CublasFloat16(device)
    first, second = backend.bind(op), backend.bind(op)
    assert first.args[1] is second.args[1]
    first()
    torch.testing.assert_close(
        op.out[0], op.weight.dense(slice(0, 96))[:, 7] * 2**19, rtol=2**-10, atol=1
    )


def test_sdpa_keeps_cudnn_out_on_a_gpu(monkeypatch):
    attend, allowed = torch.nn.functional.scaled_dot_product_attention, []

    def spy(*arguments, **options):
        allowed.append(
            (torch.backends.cuda.cudnn_sdp_enabled(), torch.backends.cuda.flash_sdp_enabled())
        )
        return attend(*arguments, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", spy)
    Sdpa(AbsentGpu("sm_90")).attend(*torch.randn(3, 2, 4, 8))
    assert allowed == [(False, True)] and torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize(
    ("arch", "hidden", "attention", "linear"),
    [
        ("sm_90", 1024, "gluon", "gluon:64,cublas"),
        ("sm_90", 2048, "gluon", "gluon:32,cublas"),
        *((arch, 2048, "triton", "triton") for arch in ("sm_80", "sm_120", "gfx942")),
    ],
)
def test_auto_is_a_rule_that_a_user_could_have_written(
    monkeypatch, arch, hidden, attention, linear
):
    monkeypatch.delenv("TRITON_INTERPRET")
    automatic, written = (
        Selection(AbsentGpu(arch), "fp8", *each) for each in ((), (attention, linear))
    )
    automatic.fit_width(hidden)
    assert automatic.rules == written.rules and str(written.rules["linear"]) == linear
    own = Selection(AbsentGpu("sm_90"), "fp8", linear="gluon:50,cublas")
    own.fit_width(hidden)
    assert own.rules["linear"].limits == (50,) and not own.avoid("linear", ["gluon"])


@pytest.mark.parametrize(
    ("backend", "arch", "dependent"),
    [(Triton, "sm_90", False), (Cublas, "sm_80", False), (Cublas, "sm_90", True)],
)
def test_only_a_chain_on_sm_90_has_dependent_launches(backend, arch, dependent):
    device = AbsentGpu(arch)
    ops = step_ops(device, Config(64, 64, 64, 1, 1, 1, 64, 512), "fp8", 32)
    calls = [call for each in backend(device).compile(ops[:3]).launches for call in each.calls]
    first, *rest = (
        each.constants.get("launch_pdl", False) for each in calls if isinstance(each, Kernel)
    )
    assert not first and set(rest) == {dependent}


def test_the_ptx_that_widens_fp8_gives_every_code_its_value():
    """The interpreter runs no assembly, so its five instructions are followed here, as the PTX manual defines them."""

    def prmt(low, high, selector):
        picks = [selector >> 4 * place & 15 for place in range(4)]
        chosen = [(high << 32 | low) >> 8 * (pick & 7) & 255 for pick in picks]
        signed = [
            (byte >> 7) * 255 if pick & 8 else byte
            for pick, byte in zip(picks, chosen, strict=True)
        ]
        return int.from_bytes(bytes(signed), "little")

    def halves(word):
        return torch.tensor([word], dtype=torch.uint32).view(torch.bfloat16)

    def fma(a, b, c):
        return (
            (halves(a).double() * halves(b).double() + halves(c).double())
            .bfloat16()
            .view(torch.uint32)
            .item()
        )

    does = {
        "mov": int,
        "prmt": prmt,
        "shl": lambda a, b: a << b & 2**32 - 1,
        "and": int.__and__,
        "fma": fma,
    }
    for code in range(256):
        codes = torch.tensor([code, code ^ 0x80, code * 5 % 256, 255 - code], dtype=torch.uint8)
        registers = {"$2": codes.view(torch.uint32).item()}
        for name, operands in re.findall(r"^(\w+)\.\S+ (.*);", E4M3_TO_BF16.value, re.MULTILINE):
            target, *sources = operands.split(", ")
            registers[target] = does[name](
                *(registers[each] if each in registers else int(each, 0) for each in sources)
            )
        widened, expected = (
            torch.cat([halves(registers[each]) for each in ("$0", "$1")]),
            codes.view(torch.float8_e4m3fn).float(),
        )
        assert torch.equal(widened.float()[~expected.isnan()], expected[~expected.isnan()])


@pytest.mark.parametrize(("unfinished", "overwritten"), [(1, [0]), (0, [])])
def test_a_register_that_is_loaded_under_an_unfinished_wgmma_is_found(unfinished, overwritten):
    listing = f"""
        /*0000*/ LDS.U16 R89, [R118] ;
        /*0010*/ HGMMA.64x128x16.F32.BF16 R24, R88, gdesc[UR8], R24, gsb0 ;
        /*0020*/ WARPGROUP.DEPBAR.LE gsb0, {unfinished:#x} ;
        /*0030*/ @P0 BRA 0x0 ;
        /*0040*/ EXIT ;
    """
    assert machine_code.overwritten_operands(machine_code.parse(listing)) == overwritten
