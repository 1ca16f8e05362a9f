"""The systems that the benchmarks compare, and the settings of their processes."""

from dataclasses import dataclass, replace

from files import CACHE

# With these, glibc keeps freed memory and uses huge pages, which can speed a peer up a lot.
TUNED_ALLOCATOR = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": "17179869184",
    "MALLOC_TOP_PAD_": "268435456",
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
}
ALLOCATORS = {"default": {}, "tuned": TUNED_ALLOCATOR}

COMPILER_CACHES = {
    "TORCHINDUCTOR_CACHE_DIR": str(CACHE / "inductor"),
    "JAX_COMPILATION_CACHE_DIR": str(CACHE / "xla"),
}
HELD_TO_AVX2 = {
    "ONNXTRAIN_MAX_ISA": "avx2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "TORCHINDUCTOR_CACHE_DIR": str(CACHE / "inductor-avx2"),
}


@dataclass(frozen=True)
class System:
    title: str
    module: str  # Has `open_step`.
    environment: str = "peers"  # Under .env/.
    allocators: tuple[str, ...] = tuple(ALLOCATORS)
    can_hold_to_avx2: bool = True
    precision: str = "fp32"

    @property
    def is_ours(self) -> bool:
        return self.title.startswith("onnxtrain")

    def in_bfloat16(self) -> "System":
        return replace(self, title=f"{self.title}, bf16", precision="bf16")


# Not beside PyTorch, whose environment has a NumPy that loads 15 MB of MKL.
OURS = System("onnxtrain", "system_onnxtrain", "dev", allocators=("default",))
MODULE = System("onnxtrain Module", "system_module", "dev", allocators=("default",))
EAGER = System("PyTorch eager", "system_pytorch")
SYSTEMS = {
    "onnxtrain": OURS,
    "eager": EAGER,
    "compile": System("torch.compile", "system_compile"),
    "jax": System("JAX", "system_jax", "jax", can_hold_to_avx2=False),
    "ort": System("ORT Training", "system_ort", "ort", can_hold_to_avx2=False),
}
