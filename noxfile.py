"""Every task of the project. `nox -l` lists them."""

import os
import pathlib
import runpy
import shutil
import subprocess
import sys
import tempfile

import nox

nox.options.sessions = ["tests"]
nox.options.default_venv_backend = "uv|virtualenv"
nox.options.error_on_missing_interpreters = True

# uv compiles no bytecode, and without any, each process would take seconds to import JAX.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

ROOT = pathlib.Path(__file__).parent.resolve()
KERNELS = "hijax-qarray-cpu"
PURE = sorted({path.parent.name for path in ROOT.glob("packages/*/pyproject.toml")} - {KERNELS})
# For each supported minor version of JAX: the requirement, and the oldest Python that has it.
JAX = {"0.10": ("jax==0.10.2", 11), "0.11": ("jax==0.11.*", 12), "0.12": ("jax==0.12.*", 12)}
NEXT_DEFAULTS = ["JAX_REMAT3", "JAX_CUSTOM_JVP3", "JAX_CUSTOM_VJP3"]
CONFORMANCE = sorted(map(str, ROOT.glob("packages/*/tests/*_conformance.py")))
TEST_TOOLS = ["pytest-xdist", "hypothesis", "optax", "flax", "equinox", "orbax-checkpoint", "nox"]
TEST_TOOLS += ["mypy", "tokenizers>=1", "lineax", "diffrax", "numpyro"]
EXAMPLE_TOOLS = ["huggingface_hub", "tokenizers>=1", "optax"]
PEERS = ["transformers", "accelerate", "compressed-tensors", "bitsandbytes"]
PEERS += ["peft", "mlx[cpu]" if sys.platform == "linux" else "mlx", "torch==2.13.0"]
BENCH_JAX = "jax!=0.12.2"  # Flax, which Qwix imports, fails on that one.
COMPILER = "0.12.1"  # The JAX whose GPU compiler the forms of products were chosen with.
BONSAI = "git+https://github.com/jax-ml/bonsai@36284254cf738d99c1c5d1e3a292d27656a0a365"
FIRST_RELEASE = "7828853"


def source(package: str) -> str:
    return str(ROOT / "packages" / package)


EDITABLE = [argument for package in PURE for argument in ("-e", source(package))]
HAS_COMPILER = any(map(shutil.which, (os.environ.get("CXX", "c++"), "g++", "clang++")))
WITH_KERNELS = ["-r", str(ROOT / ".ci" / "kernels.txt")] if HAS_COMPILER else []
# Compiling makes and frees many small objects. The tests run about 8% faster if glibc keeps them.
MALLOC = {"tcache_count": 4000, "trim_threshold": 2**30, "top_pad": 2**26, "hugetlb": 1}


def install(session: nox.Session, *extra: str) -> None:
    """Install every package, and the kernels if there is a compiler to build them."""
    if not HAS_COMPILER:
        session.warn("There is no C++ compiler, so quantized products will run on XLA alone.")
    session.install(*EDITABLE, *WITH_KERNELS, *extra)


def install_llama_cpp(session: nox.Session) -> None:
    """It is compiled for this machine, in some minutes. Prebuilt copies can be far slower."""
    # GCC 12 drops the stores that describe AMX's tiles, and llama.cpp then crashes.
    cpu = pathlib.Path("/proc/cpuinfo")
    has_amx = cpu.exists() and "amx_int8" in cpu.read_text()
    session.install(
        "llama-cpp-python", env={"CXXFLAGS": "-fno-tree-dse -fno-dse"} if has_amx else {}
    )


def pytest(session: nox.Session, *options: str) -> None:
    absent = [] if HAS_COMPILER else ["--ignore", source(KERNELS)]
    shared = ["-q", "-n", "auto", "--dist", "worksteal", *absent]
    tunables = ":".join(f"glibc.malloc.{name}={value}" for name, value in MALLOC.items())
    session.run("pytest", *shared, *options, *session.posargs, env={"GLIBC_TUNABLES": tunables})


def find_python(oldest: int) -> str:
    """An interpreter of at least Python 3.`oldest`: this one, one on the path, or one of pyenv's."""
    if sys.version_info.minor >= oldest:
        return sys.executable
    pyenv = pathlib.Path(os.environ.get("PYENV_ROOT", pathlib.Path.home() / ".pyenv"))
    for name in (f"python3.{minor}" for minor in range(oldest, oldest + 6)):
        for path in filter(None, [shutil.which(name), *pyenv.glob(f"versions/*/bin/{name}")]):
            if subprocess.run([path, "-V"], capture_output=True, check=False).returncode == 0:
                return str(path)
    return f"3.{oldest}"  # nox then fails, and says that this is missing.


@nox.session
def demo(session: nox.Session) -> None:
    """Show the plugins, a quantized value in a jaxpr, and a small quantized model."""
    install(session)
    session.run("python", "docs/examples/demo.py")


@nox.session
def tests(session: nox.Session) -> None:
    """Run the tests, on the newest JAX that this Python has. The next two sessions have the rest."""
    install(session, *TEST_TOOLS)
    pytest(session, "-m", "not hijax and not slow and not manual")


@nox.session
def conformance(session: nox.Session) -> None:
    """Run every conformance check on every type, and the other slow tests."""
    install(session, *TEST_TOOLS)
    pytest(session, "-m", "hijax or slow")


@nox.session
def manual(session: nox.Session) -> None:
    """Run the examples of the manual and the READMEs."""
    install(session, *TEST_TOOLS)
    pytest(session, "-m", "manual", "tests/test_docs.py")


def define_jax_session(minor: str, requirement: str, oldest_python: int) -> None:
    def run(session: nox.Session) -> None:
        install(session, requirement, *TEST_TOOLS)
        pytest(session)

    run.__doc__ = f"Run every test on JAX {minor}."
    nox.session(name=f"jax-{minor}", python=find_python(oldest_python))(run)


for minor, (requirement, oldest_python) in JAX.items():
    define_jax_session(minor, requirement, oldest_python)


@nox.session(python=find_python(12))
@nox.parametrize("flags", [False, True], ids=["today", "flags"])
def upcoming(session: nox.Session, flags: bool) -> None:
    """Run every test on JAX's newest pre-release, also with the flags that will become defaults."""
    install(session, *TEST_TOOLS)
    session.install("--upgrade", "--pre", "jax", "jaxlib")
    session.env.update(
        HIJAX_TRY_NEWER_JAX="1", **dict.fromkeys(NEXT_DEFAULTS if flags else (), "1")
    )
    pytest(session)


@nox.session
@nox.parametrize("devices", [1, 2, 8], ids=["1", "2", "8"])
@nox.parametrize("platform", ["gpu", "tpu"], ids=["gpu", "tpu"])
def imitate(session: nox.Session, platform: str, devices: int) -> None:
    """Run the conformance suite on a CPU that rounds products as an accelerator does."""
    session.install(*EDITABLE, "pytest-xdist")
    env = {"HIJAX_PLATFORM": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}
    options = ["-q", "-n", "auto", "-p", "imitate_accelerator", "--imitate", platform]
    suites = [path for path in CONFORMANCE if KERNELS not in path]
    session.run("pytest", *options, *suites, *session.posargs, env=env)


@nox.session
def programs(session: nox.Session) -> None:
    """Compare 2,000 random programs with their dense twins, or those with seeds `start:stop`."""
    install(session, "pytest-xdist")
    seeds = {"HIJAX_PROGRAMS": "".join(session.posargs) or "0:2000"}
    session.run("pytest", "-q", "-n", "auto", "tests/test_random_programs.py", env=seeds)


@nox.session
def sequences(session: nox.Session) -> None:
    """Follow 500 matrices through random steps, merges and saves, or those with seeds `start:stop`."""
    install(session, "pytest-xdist", "optax")
    seeds = {"HIJAX_SEQUENCES": "".join(session.posargs) or "0:500"}
    session.run("pytest", "-q", "-n", "auto", "tests/test_random_sequences.py", env=seeds)


# These are the sessions that downstream noxfiles get, loaded before anything is installed.
PLATFORMS = runpy.run_path(f"{source('hijax-testing')}/src/hijax_testing/_nox.py")
if PLATFORMS["_EXTRAS"]["gpu"]():
    # Most of the time goes on compiling, so several processes share the GPU.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    suites = [source("hijax-qarray-gpu"), *(path for path in CONFORMANCE if KERNELS not in path)]
    PLATFORMS["nox_sessions"](
        install=[*EDITABLE, "pytest-xdist"], pytest_args=["-q", "-n", "auto", *suites]
    )
else:
    PLATFORMS["nox_sessions"](install=[*EDITABLE, *WITH_KERNELS], pytest_args=["-q", *CONFORMANCE])


@nox.session(name="compile", python=find_python(12))
def compile_for_gpus(session: nox.Session) -> None:
    """Compile quantized products for three GPUs, on Linux with none, and test the GPU kernel."""
    session.install(*EDITABLE, f"jax=={COMPILER}", "pytest-xdist")
    # The plugin's other dependencies are gigabytes of libraries that only a device needs.
    plugin = [f"jax-cuda13-{part}=={COMPILER}" for part in ("pjrt", "plugin")]
    session.install("--no-deps", *plugin, "nvidia-cuda-nvcc", "nvidia-nvvm")
    session.env["JAX_PLATFORMS"] = "cpu"
    shared = ["-q", "-n", "auto", "--dist", "worksteal"]
    session.run("pytest", *shared, source("hijax-qarray-gpu"))
    # The root's conftest.py is left out, since it turns XLA's optimizations off.
    options = ["tests/compile", "-o", "python_files=compile_*.py", "--confcutdir", "tests/compile"]
    for chip in "A100", "H100", "B200":
        session.run("pytest", *options, *shared, f"--chip={chip}", *session.posargs)


@nox.session(name="bench-gpu", python=find_python(12))
def bench_gpu(session: nox.Session) -> None:
    """Measure each format's products on an accelerator. With --no-venv it needs no network."""
    if session.venv_backend != "none":
        accelerator = filter(None, (PLATFORMS["_EXTRAS"][name]() for name in ("gpu", "tpu")))
        session.install(*EDITABLE, BENCH_JAX, "qwix", *accelerator)
    session.run("python", "benchmarks/accelerator.py", *session.posargs)


@nox.session(venv_backend="virtualenv", python=find_python(12))
def wheelhouse(session: nox.Session) -> None:
    """Put the wheels that `gpu` and `bench-gpu` need in build/, for a machine that has only JAX."""
    shutil.rmtree(folder := ROOT / "build" / "wheelhouse", ignore_errors=True)
    wanted = [*map(source, PURE), "nox", "pytest-xdist"]
    session.run("python", "-m", "pip", "wheel", "-q", "--wheel-dir", str(folder), *wanted)
    for name in "jax", "jaxlib", "numpy", "scipy", "ml_dtypes", "opt_einsum":
        for wheel in folder.glob(f"{name}-*.whl"):
            wheel.unlink()


@nox.session
def lint(session: nox.Session) -> None:
    """Run ruff on all code, and check the imports and the types of the packages' source."""
    session.install(*EDITABLE, *WITH_KERNELS, "ruff", "mypy", "import-linter", "nox")
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("lint-imports", "--no-cache")
    session.run("mypy")


@nox.session
def gpt2(session: nox.Session) -> None:
    """Run GPT-2 on quantized weights, beside float32."""
    install(session, *EXAMPLE_TOOLS)
    session.run("python", "docs/examples/gpt2.py", *session.posargs)


@nox.session
def llama(session: nox.Session) -> None:
    """Run `hijax-hub run` on a GGUF file, a folder or a name on the Hub, or on a small example."""
    install(session)
    has_model = session.posargs and not session.posargs[0].startswith("-")
    example = ["HuggingFaceTB/SmolLM2-135M-Instruct", "--prompt", "What is the capital of France?"]
    session.run("hijax-hub", "run", *([] if has_model else example), *session.posargs)


@nox.session(venv_backend="virtualenv")
def peers(session: nox.Session) -> None:
    """Check files and logits against llama.cpp, Transformers, PEFT and the other formats' makers."""
    install(session, *PEERS)
    install_llama_cpp(session)
    # The root's conftest.py is left out: these models need optimized code, and promote freely.
    options = ["-q", "-s", "-o", "python_files=peer_*.py", "--confcutdir", "tests/peers"]
    session.run("pytest", "tests/peers", *options, *session.posargs)


@nox.session
def transcripts(session: nox.Session) -> None:
    """Run the manual's terminal transcripts, which need GPT-2's checkpoint."""
    session.install(*EDITABLE, "huggingface_hub")
    session.run("python", "tests/transcripts.py")


@nox.session
def qlora(session: nox.Session) -> None:
    """Fine-tune LoRA adapters on a 4-bit distilgpt2."""
    install(session, *EXAMPLE_TOOLS)
    session.run("python", "docs/examples/qlora.py", *session.posargs)


@nox.session
def sampler(session: nox.Session) -> None:
    """Run Tunix's own sampler with `hijax.lifting()` and without, and compare its model with Qwix's."""
    session.install("google-tunix", JAX["0.10"][0])
    install(session)  # Afterwards, since Tunix asks for an older safetensors than it needs.
    session.run("python", "docs/examples/sampler.py", *session.posargs)
    session.run("python", "benchmarks/one_call.py")


@nox.session(python=find_python(12))
def libraries(session: nox.Session) -> None:
    """Quantize, run, adapt and restore other people's models, in Flax NNX, Keras and Equinox."""
    # KerasHub 0.32 cannot import on a later Keras.
    install(
        session, BENCH_JAX, "flax", "equimo", "keras==3.15.*", "grain", "etils[epath]", "pillow"
    )
    session.install("regex", "kagglehub", "sentencepiece")
    # Bonsai pins an older JAX, and KerasHub asks for TensorFlow. Neither needs it here.
    session.install("--no-deps", "keras-hub==0.32.*", BONSAI)
    options = ["-q", "-o", "python_files=library_*.py", "--confcutdir", "tests/libraries"]
    session.run("pytest", "tests/libraries", *options, *session.posargs)


@nox.session
def graph(session: nox.Session) -> None:
    """Train a graph convolution on a sparse adjacency matrix of 200,000 nodes."""
    session.install(*EDITABLE)
    session.run("python", "docs/examples/graph_convolution.py", *session.posargs)


@nox.session
def poisson(session: nox.Session) -> None:
    """Solve a Poisson problem with 250,000 unknowns, and differentiate it by its coefficients."""
    session.install(*EDITABLE, "lineax")
    session.run("python", "docs/examples/poisson.py", *session.posargs)


@nox.session
def multihost(session: nox.Session) -> None:
    """Shard a quantized weight across two processes."""
    install(session)
    session.run("python", "docs/examples/multihost.py")


def install_release(session: nox.Session) -> str:
    """Put the first release in an environment of its own, and return that one's Python."""
    folder = pathlib.Path(session.create_tmp(), "release").resolve()
    url = f"git+{ROOT.as_uri()}@{FIRST_RELEASE}#subdirectory=packages"
    packages = [f"{url}/{name}" for name in ("hijax-core", "hijax-qarray", KERNELS)]
    packages.append("pydantic")  # The benchmarks' model reads its config with this.
    session.install("uv")
    session.run("uv", "venv", "-q", "--allow-existing", "--python", f"{session.bin}/python", folder)
    session.run("uv", "pip", "install", "-q", "--python", folder, BENCH_JAX, *packages)
    return f"{folder}/bin/python"


@nox.session(python=find_python(12))
def bench(session: nox.Session) -> None:
    """Measure speed, memory and accuracy beside llama.cpp, dense JAX, Qwix and ONNX Runtime."""
    accelerator = list(filter(None, (PLATFORMS["_EXTRAS"][name]() for name in ("gpu", "tpu"))))
    peers = ["qwix", "onnx", "onnxruntime"]
    install(session, BENCH_JAX, *EXAMPLE_TOOLS, *peers, "matplotlib", *accelerator)
    options = session.posargs or ["--chart", "docs/products.png"]
    if not accelerator:
        install_llama_cpp(session)
        options += [
            "--baseline",
            install_release(session),
            "--files",
            f"{session.cache_dir}/models",
        ]
    session.run("python", "benchmarks/run.py", *options)


@nox.session
def calibration(session: nox.Session) -> None:
    """Measure what `calibrate` gains and costs, beside llama.cpp. It takes two hours on two cores."""
    install(session, *EXAMPLE_TOOLS, "matplotlib", "scikit-image")
    install_llama_cpp(session)
    options = session.posargs or ["--chart", "docs/calibration.png"]
    session.run("python", "benchmarks/calibration.py", *options)


@nox.session(python=find_python(12))
def training(session: nox.Session) -> None:
    """Train a small transformer with each low-precision recipe, beside float32 and Qwix."""
    session.install(*EDITABLE, BENCH_JAX, "flax", "optax", "qwix", "matplotlib")
    options = session.posargs or ["--chart", "docs/training.png"]
    session.run("python", "benchmarks/training.py", *options)


@nox.session
def asan(session: nox.Session) -> None:
    """Run the kernels' tests under AddressSanitizer. It needs GCC on Linux."""
    session.install(*EDITABLE)
    session.install(
        "--force-reinstall", "--no-deps", "-Ccmake.define.HIJAX_SANITIZE=ON", source(KERNELS)
    )
    runtimes = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    env = {"LD_PRELOAD": " ".join(runtimes), "ASAN_OPTIONS": "detect_leaks=0"}
    session.run("pytest", "-q", "--capture=sys", "-k", "test_cpu_", source(KERNELS), env=env)


@nox.session(venv_backend="none")
@nox.parametrize("kind", ["address", "thread", "arm"], ids=["address", "thread", "arm"])
def native(session: nox.Session, kind: str) -> None:
    """Check the kernels without XLA, VNNI's too: under a sanitizer, or for Arm under QEMU."""
    options, emulator = [f"-DHIJAX_SANITIZE={kind}"], []
    if kind == "arm":
        compiler, emulator = "aarch64-linux-gnu-g++", ["qemu-aarch64", "-cpu", "max"]
        if not shutil.which(compiler) or not shutil.which(emulator[0]):
            session.error("This needs Debian's g++-aarch64-linux-gnu and qemu-user, or the like.")
        options = [f"-DCMAKE_CXX_COMPILER={compiler}", "-DCMAKE_EXE_LINKER_FLAGS=-static"]
        options.append("-DCMAKE_BUILD_TYPE=Release")
    folder = str(ROOT / ".nox" / f"native-{kind}")
    session.run("cmake", "-S", source(KERNELS), "-B", folder, "-DHIJAX_CHECK=ON", *options)
    session.run("cmake", "--build", folder)
    session.run(*emulator, f"{folder}/check", *session.posargs)


@nox.session
def docs(session: nox.Session) -> None:
    """Build the manual into site/, with warnings as errors."""
    session.install(*EDITABLE, "sphinx", "myst-parser", "furo")
    session.install("equinox", "orbax-checkpoint")
    session.run("sphinx-build", "-W", "--keep-going", "-q", "-E", "docs", "site")


@nox.session
def support(session: nox.Session) -> None:
    """Rewrite the table of types by transformations from a run of the conformance suite."""
    install(session, "pytest-xdist")
    report = f"{session.create_tmp()}/conformance.xml"
    session.run("pytest", "-q", "-n", "auto", f"--junitxml={report}", *CONFORMANCE)
    session.run("python", "docs/support_table.py", report)


def build_into(session: nox.Session, folder: pathlib.Path, packages: list[str]) -> None:
    session.install("uv")
    for package in packages:
        session.run("uv", "build", "--out-dir", str(folder), source(package), silent=True)


@nox.session
def build(session: nox.Session) -> None:
    """Build and check an sdist and a wheel of each package, or of those named, in dist/."""
    shutil.rmtree(dist := ROOT / "dist", ignore_errors=True)
    build_into(session, dist, session.posargs or [*PURE, KERNELS])
    for wheel in list(dist.glob("*-linux_*.whl")):
        session.install("auditwheel", "patchelf")
        session.run("auditwheel", "repair", "--wheel-dir", str(dist), str(wheel), silent=True)
        wheel.unlink()
    session.install("twine")
    session.run("twine", "check", "--strict", *map(str, dist.glob("hijax*")))


@nox.session
def installs(session: nox.Session) -> None:
    """After `build`: run each README's example in a clean environment, installed in each way."""
    session.run("python", "tests/installs.py", *session.posargs)


@nox.session
def downstream(session: nox.Session) -> None:
    """Copy the example plugin elsewhere, and run its own noxfile against built wheels."""
    with tempfile.TemporaryDirectory() as temporary:
        wheels, project = pathlib.Path(temporary, "wheels"), pathlib.Path(temporary, "diag")
        build_into(session, wheels, ["hijax-core", "hijax-testing"])
        shutil.copytree(ROOT / "docs" / "examples" / "diag", project)
        session.install("nox", *map(str, wheels.glob("*.whl")), str(project))
        with session.chdir(project):
            session.run("nox", "--no-venv", "-s", "cpu", "--", "-q")
