#!/usr/bin/env bash
# Runs tests in a Windows Python, under Wine on x86-64 Linux. It needs wine, micromamba and ld.
#
#     scripts/test_on_windows.sh                      # the kernel, runtime, file and command tests
#     scripts/test_on_windows.sh --quick              # a few of each
#     scripts/test_on_windows.sh tests/base -k cache  # any arguments for pytest
#     scripts/test_on_windows.sh --python -m stridewise doctor
#     scripts/test_on_windows.sh --set-up             # only download
#
# Python, its packages and Wine's files go into WINDOWS_ROOT, once.
set -euo pipefail
cd "$(dirname "$0")/.."
root="${WINDOWS_ROOT:-$PWD/build/windows}"
version=3.11 # later ones query WMI as they start, and Wine 8 cannot answer

whole=(
    tests/{base,cli,codegen,engine,exec,kernels,plan,runtime,volumes}
    tests/formats/test_{bad_files,old_files,onnx_outline,saved_files,saved_recipes,torch_sources}.py
    # These need nnU-Net, MONAI and Dask, which are not installed there.
    --ignore-glob "*nnunet*" --ignore tests/volumes/cluster --ignore tests/exec/adapters
    --ignore tests/volumes/resampling/test_lazy_resampling.py
)
quick=(
    tests/base/test_{cache,cancel_token,drafts,hardware}.py
    tests/codegen/test_{abi,halves}.py
    tests/runtime
    tests/cli/test_segment_command.py::test_each_format_to_each
)

export WINEPREFIX="$root/prefix" WINEDEBUG=-all
# Wine is to offer neither .NET nor a browser, and to open no debugger after a crash.
export WINEDLLOVERRIDES="mscoree=;mshtml=;winedbg.exe="

install_wheels() {
    python3 -m pip install --quiet --no-compile --no-warn-conflicts --target "$root/site-packages" \
        --platform win_amd64 --python-version "$version" --only-binary :all: "$@"
}

set_up() {
    CONDA_OVERRIDE_WIN=10 micromamba create --quiet --yes --prefix "$root/python" \
        --platform win-64 --channel conda-forge "python=$version"
    # pip judges markers by this system. So name what only Windows needs (colorama, psutil), and
    # install torch without its dependencies, which here would be CUDA's.
    install_wheels llvmlite ml-dtypes numpy onnx platformdirs rich safetensors typer xxhash \
        colorama psutil nibabel pillow pynrrd zarr \
        contourpy highdicom imagecodecs pydicom SimpleITK tifffile scikit-image \
        hypothesis onnxruntime pytest pytest-xdist filelock fsspec jinja2 networkx setuptools sympy
    mapfile -t pinned < <(grep -oE 'torch(vision)?==[0-9.]+' pyproject.toml)
    install_wheels --no-deps "${pinned[@]}"
    echo "Z:$root/site-packages" > "$root/python/Lib/site-packages/wheels.pth"
    # Wheels that are written in Rust get random numbers from a DLL that Wine 8 lacks. This one
    # holds no code, and forwards to an older function that does the same.
    echo "EXPORTS ProcessPrng = advapi32.SystemFunction036" > "$root/forward.def"
    ld -m i386pep --shared --entry 0 -o "$root/python/bcryptprimitives.dll" "$root/forward.def"
    wine winecfg /v win10
    touch "$root/ready"
}

windows_python() {
    # Microsoft's own C and C++ libraries come with this Python, and take the place of Wine's.
    export WINEDLLOVERRIDES="$WINEDLLOVERRIDES;ucrtbase,vcruntime140,vcruntime140_1,msvcp140=n,b"
    export WINEPATH="Z:$root/python;Z:$root/python/Library/bin"
    export PYTHONPATH="Z:$PWD/src" PYTHONPYCACHEPREFIX="Z:$root/bytecode"
    export KMP_AFFINITY=disabled # or PyTorch's OpenMP asks about NUMA nodes, and Wine 8 cannot say
    # Wine does not ask Linux for AMX, so PyTorch's libraries would crash on a CPU that has it.
    export MKL_ENABLE_INSTRUCTIONS=AVX512 ONEDNN_MAX_CPU_ISA=AVX512_CORE_BF16
    unset PYTHONDONTWRITEBYTECODE STRIDEWISE_CACHE
    # This Python does not start if Wine hands it a file as a standard stream, so give it pipes.
    : | wine "$root/python/python.exe" "$@" 2>&1 | cat
}

[[ -e "$root/ready" ]] || set_up

case "${1:-}" in
--set-up) ;;
--python) windows_python "${@:2}" ;;
--quick)
    windows_python -m stridewise doctor
    windows_python -m pytest -q "${quick[@]}"
    ;;
"") windows_python -m pytest -q -rsfE "${whole[@]}" ;;
*) windows_python -m pytest "$@" ;;
esac
